"""What the pages refer to exists, and the reference pages leave nothing out."""

import inspect
import re
from dataclasses import fields

from pages import ROOT, anchors, each_page, links, prose

from optimize_model import FusionOptions, optimize
from optimize_model.cli import main
from optimize_model.passes.table import optional_names

FLAGS = {flag: option for option in main.params for flag in option.opts if flag.startswith("-")}


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def words_in_code(name):
    return set(re.findall(r"[\w-]+", " ".join(code_spans(ROOT / "docs" / name))))


@each_page
def test_links_lead_to_files_and_headings(page):
    for target in links(page):
        name, _, anchor = target.partition("#")
        linked = page.parent / name if name else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), target


@each_page
def test_the_flags_and_rules_in_the_text_exist(page):
    scripts = "".join(script.read_text() for script in ROOT.glob("scripts/*.py"))
    known = {*FLAGS, *re.findall(r'add_argument\(\s*"(--[\w-]+)', scripts), "--flag"}
    text = " ".join(span for span in code_spans(page) if span.startswith(("--", "optimize-model ")))
    assert set(re.findall(r"--\w[\w-]*", text)) - known == set()
    disabled = {name for names in re.findall(r"--disable ([a-z][\w,-]*)", text) for name in names.split(",")}
    assert disabled - set(optional_names()) == set()


@each_page
def test_the_source_files_in_the_text_exist(page):
    paths = [span for span in code_spans(page) if re.fullmatch(r"\w+/[\w/]+\.py", span)]
    assert [path for path in paths if not any((ROOT / top / path).exists() for top in ("", "optimize_model"))] == []


def test_every_flag_is_documented():
    ours = {flag for flag, option in FLAGS.items() if not option.hidden}
    assert ours - words_in_code("command-line.md") == set()


def test_every_argument_and_option_is_documented():
    names = {*inspect.signature(optimize).parameters, *(field.name for field in fields(FusionOptions))}
    assert names - words_in_code("python-api.md") == set()


def test_the_table_of_fusions_has_real_names():
    table = prose(ROOT / "docs/command-line.md").partition("| Fusion |")[2].partition("\n\n")[0]
    names = {row.split("|")[2].strip(" `") for row in table.splitlines()[2:]}
    assert {"embed-layer-norm", "attention", "skip-layer-norm", "bias-gelu"} <= names <= set(optional_names())


def test_the_readme_links_to_every_page():
    linked = {ROOT / target.partition("#")[0] for target in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) - linked == set()
