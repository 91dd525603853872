"""`--help`, with the flags in groups."""

import click

from . import drop_in

# Each group runs from this flag to the next group's, in the order in which the command declares them.
_GROUPS = {
    "--target": "Where the model will run",
    "--type": "Fusions",
    "--quantize": "Precision (lossy)",
    "--genai": "Inputs, outputs and generation",
    "--no-verify": "Verification",
    "--benchmark": "Timing",
    "--dry-run": "Output",
}


class Command(drop_in.PrefixCommand):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        title = ""
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                title = _GROUPS.get(parameter.opts[0], title)
                groups.setdefault(title, []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)
