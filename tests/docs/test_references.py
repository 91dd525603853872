"""What the pages refer to exists, and the reference pages leave nothing out."""

import inspect
import re
import runpy
from dataclasses import fields

import pytest
from pages import PAGES, ROOT, anchors, blocks, each_page, links, prose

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


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda name: runpy.run_path(str(ROOT / "scripts" / name))


def test_the_generated_lists_are_current(script):
    writer, pages = script("write_reference.py"), [page.read_text(encoding="utf-8") for page in PAGES]
    assert sorted(re.findall(r"<!-- generated: (\w+)", "".join(pages))) == sorted(writer["LISTS"])
    assert pages == [*map(writer["renewed"], pages)], "run scripts/write_reference.py"


def test_every_pass_is_listed():
    assert set(optional_names()) - words_in_code("command-line.md") == set()


def test_the_check_of_the_recipes_leaves_no_block_out(script):
    check = script("check_recipes.py")
    shell = "".join(check["recipes"]().values())
    printed = blocks((ROOT / "docs/recipes.md").read_text(encoding="utf-8"))
    assert [line for block in printed for line in block.text.splitlines() if line not in shell] == []


def test_a_recipe_fails_with_any_of_its_commands(script, tmp_path):
    passes = script("check_recipes.py")["passes"]
    assert passes("true && true\ntrue\n", tmp_path) and not passes("false && true\ntrue\n", tmp_path)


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
