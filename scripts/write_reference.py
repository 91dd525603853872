"""Rewrites the lists in docs/ that come from the code: flags, passes, note codes and runtime versions.

    python scripts/write_reference.py

Each lies between the lines `<!-- generated: NAME -->` and `<!-- end -->`. A test fails if one is out of date.
"""

import no_telemetry  # noqa: F401

import ast
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from optimize_model.cli import main as command
from optimize_model.cli.help import grouped_options
from optimize_model.passes.simplify import CANONICAL
from optimize_model.passes.table import OPT_IN, cpu_table, optional_names
from optimize_model.targets.operators import OPERATORS
from optimize_model.targets.releases import LIMITS, OLDEST

ROOT = Path(__file__).resolve().parents[1]
_GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _item(title: str, names: Iterable[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in names)
    return textwrap.fill(f"- {title}: {listed}", 120, subsequent_indent="  ", break_on_hyphens=False)


def flags() -> Iterator[str]:
    context = click.Context(command)
    for title, options in grouped_options(command, context).items():
        yield f"### {title}\n"
        for usage, text in filter(None, (option.get_help_record(context) for option in options)):
            yield f"- `{usage.partition('  ')[0]}`: {text.partition('  [')[0]}"
        yield ""


def passes() -> Iterator[str]:
    """A rule that several passes run is listed under the first."""
    table = cpu_table()
    unlisted = set(optional_names()) - {"all", *(stage.name for stage in table)}
    groups: dict[str | None, list[str]] = defaultdict(list)
    sets = [(stage.name, rules) for stage in table if stage.name for rules in (stage.rules, stage.applies)]
    for owner, rules in [(None, CANONICAL), *sets]:
        found = dict.fromkeys(rule.name for rule in rules or () if rule.name in unlisted)
        groups[owner] += found
        unlisted -= found.keys()
    yield from (
        _item(f"**`{owner}`**" if owner else "In every pass", names) for owner, names in groups.items() if names
    )
    yield _item("Others", sorted(unlisted | {owner for owner, names in groups.items() if owner and not names}))
    yield "\nOff without `--enable`:\n"
    yield from (f"- `{name}`, {where}." for name, where in OPT_IN.items())


def notes() -> Iterator[str]:
    codes = defaultdict(set)
    for path in (ROOT / "optimize_model").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case ast.Call(ast.Name("Note") | ast.Attribute(attr="note"), [ast.Constant(str(code)), _, *_]):
                    codes["Notes"].add(code)
                case ast.Call(ast.Name("warning"), [ast.Constant(str(code)), _]):
                    codes["Warnings"].add(code)
    yield from (_item(level, sorted(codes[level])) for level in ("Warnings", "Notes"))


def versions() -> Iterator[str]:
    added = defaultdict(list)
    for release, most in LIMITS.items():
        added[release].append(f"opset {most.opset} (IR {most.ir_version})")
    for name, record in sorted(OPERATORS.items()):
        title = name.removeprefix("ms.") if name.startswith("ms.") else f"*{name}*"
        added[record.since].append(title)
        forms = defaultdict(list)
        for form in record.forms:
            forms[form.since].append(f"**{form.title}**" if form.silent else form.title)
        for release, titles in forms.items():
            added[release].append(f"{title} with {', '.join(titles)}")
    yield from (f"- {release}: {'; '.join(added[release])}" for release in sorted(added) if release > OLDEST)


LISTS = {source.__name__: source for source in (flags, passes, notes, versions)}


def renewed(page: str) -> str:
    return _GENERATED.sub(lambda found: found[1] + "\n".join(LISTS[found[2]]()).strip() + "\n" + found[3], page)


if __name__ == "__main__":
    for page in ROOT.glob("docs/*.md"):
        page.write_text(renewed(page.read_text(encoding="utf-8")), encoding="utf-8")
