"""`--help`, with the flags in groups, and the way to `compare`."""

from typing import Any

import click

from . import drop_in
from .comparing import compare

# Each group runs from this flag to the next group's, in the order in which the command declares them.
_GROUPS = {
    "--target": "Where the model will run",
    "--type": "Fusions",
    "--fastest": "Precision (lossy)",
    "--genai": "Inputs, outputs and generation",
    "--no-verify": "Verification",
    "--benchmark": "Timing",
    "--dry-run": "Output",
}


class Command(drop_in.PrefixCommand):
    def make_context(
        self, info_name: str | None, args: list[str], parent: click.Context | None = None, **extra: Any
    ) -> click.Context:
        """No group of commands, whose arguments could not be two bare paths."""
        if args[:1] == [compare.name]:
            return compare.make_context(f"{info_name} {compare.name}", args[1:], parent, **extra)
        return super().make_context(info_name, args, parent, **extra)

    def invoke(self, ctx: click.Context) -> Any:
        return super().invoke(ctx) if ctx.command is self else ctx.command.invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, options in grouped_options(self, ctx).items():
            with formatter.section(title):
                formatter.write_dl([record for option in options if (record := option.get_help_record(ctx))])


def grouped_options(command: click.Command, context: click.Context) -> dict[str, list[click.Option]]:
    groups: dict[str, list[click.Option]] = {}
    title = ""
    for parameter in command.get_params(context):
        if isinstance(parameter, click.Option) and not parameter.hidden:
            title = _GROUPS.get(parameter.opts[0], title)
            groups.setdefault(title, []).append(parameter)
    return groups
