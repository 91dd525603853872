"""Runs the examples of each page in order, in an empty folder with tiny models and with no network.

Commands are in indented blocks, or in fenced ones of sh, console, yaml (`run:`) or diff (`+`). Fence output as `text`.

- An `optimize-model` command is always parsed, and it runs if the files that it reads exist: those of `STAND_INS`, and
  those that the page has written so far. A path that another program was given, such as the folder of an export or a
  download, stands for a full-size model, and so does every other name.
- A Python block is always compiled, and its calls of the API are checked. It runs unless it names such a path, or
  imports a package that the tests do not need.
- Of `python scripts/...`, `pytest` and `pip install`, the files, flags and extras must exist. No other program runs.
- `<!-- not run: why -->` on a line before a block keeps it from running. It is still parsed.
"""

import ast
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import numpy as np
import onnxruntime
import pytest
from command import COMMAND, call
from harness import EXPORTS
from pages import ROOT, blocks, each_page

import optimize_model
from optimize_model.cli import main
from optimize_model.passes.table import optional_names

BERT = ROOT / "examples/bert-tiny.onnx"
STAND_INS = {
    "examples/bert-tiny.onnx": BERT,
    "model.onnx": BERT,
    "export/model.onnx": BERT,
}
IMPORTABLE = {"optimize_model", "numpy", "onnx", "onnx_ir", "onnxruntime", *sys.stdlib_module_names}
WRITTEN = ("output", "their_output", "report")
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


class Reader:
    """Follows a page in the current folder."""

    def __init__(self):
        self.names = {}
        self.full_size = set()
        for name, source in STAND_INS.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, name)

    def follow(self, text):
        for block in blocks(text):
            if block.language == "python":
                self.python(block)
            elif block.is_script and block.may_run:
                self.script(block.text)
            else:
                for words in block.commands():
                    self.command(words, block.may_run)

    def is_full_size(self, path):
        return not self.full_size.isdisjoint([Path(path), *Path(path).parents[:-1]])

    def command(self, words, may_run):
        variables = [word.partition("=")[0] for word in words if re.match(r"[A-Z_]+=", word)]
        program, *arguments = words[len(variables) :]
        program = Path(program).name
        if program.startswith("python") and arguments:
            program, *arguments = arguments[1:] if arguments[0] == "-m" else arguments
        if program in ("optimize-model", "optimize_model"):
            self.optimize_model(arguments, may_run)
        elif program.startswith("scripts/"):
            source = (ROOT / program).read_text()
            for flag in re.findall(r"(?<!\S)--[\w-]+", " ".join(arguments)):
                assert f'"{flag}"' in source, f"{program} has no flag {flag}"
        elif program == "pytest":
            sources = [ROOT / word for word in arguments if word.startswith("tests")]
            assert all(source.exists() for source in sources), f"no such tests: {arguments}"
            for name in variables:
                assert not sources or f'"{name}"' in sources[0].read_text(), f"{sources[0].name} does not read {name}"
        elif program == "pip":
            for extras in re.findall(r"(?:\.|optimize.model|\.whl)\[(.*?)\]", " ".join(arguments)):
                assert set(extras.split(",")) <= set(EXTRAS), f"no such extras: {extras}"
        else:
            self.full_size.update(map(Path, arguments))

    def optimize_model(self, arguments, may_run):
        try:
            flags = main.make_context("optimize-model", list(arguments)).params
        except click.exceptions.Exit:  # --help and the like have done their work
            return
        if arguments[0] == "compare":
            return
        disabled = {name for names in flags["disable"] for name in names.split(",")}
        assert disabled <= set(optional_names()), f"--disable does not take all of {disabled}"
        paths = {name: value for name, value in flags.items() if isinstance(value, Path)}
        read = [path for name, path in paths.items() if name not in WRITTEN]
        if may_run and all(path.exists() and not self.is_full_size(path) for path in read):
            outcome = call(*arguments)
            assert outcome.exit_code == 0, f"optimize-model {shlex.join(arguments)}: {outcome.stderr}"
        else:
            self.full_size.update(path for name, path in paths.items() if name in WRITTEN)

    def script(self, text):
        """The script may hide a failure, so the command leaves a mark."""
        define = f'optimize-model() {{ {shlex.join(COMMAND)} "$@" && touch ran || touch failed; }}\n'
        places = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        done = subprocess.run(
            ["bash", "-ec", define + text], env=os.environ | {"PYTHONPATH": places}, capture_output=True, text=True
        )
        assert (done.returncode, Path("ran").exists(), Path("failed").exists()) == (0, True, False), done.stderr

    def python(self, block):
        tree, may_run = ast.parse(block.text), block.may_run
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                may_run &= {module.partition(".")[0] for module in modules} <= IMPORTABLE
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                may_run &= not self.is_full_size(node.value)
            elif isinstance(node, ast.Call) and (name := ast.unparse(node.func)) in ("optimize", "FusionOptions"):
                keywords = dict.fromkeys(keyword.arg for keyword in node.keywords if keyword.arg)
                inspect.signature(getattr(optimize_model, name)).bind(*node.args, **keywords)
        if may_run:
            exec(compile(tree, "the page", "exec"), self.names)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("optimize_model.measure.timing._SECONDS", 0)  # the fewest rounds
    return Reader()


@each_page
def test_the_examples_work(page, reader):
    text = page.read_text(encoding="utf-8")
    assert sum("```" in line for line in text.splitlines()) == 2 * len(re.findall(r"(?ms)^ *```\w*\n.*?^ *```$", text))
    reader.follow(text)


def test_the_example_with_a_shared_cache_writes_the_originals_tokens(tmp_path):
    source, shared = EXPORTS / "gpt2-optimum-eager-op14.onnx", tmp_path / "shared.onnx"
    assert call("--genai", "--no-verify", source, shared).exit_code == 0
    command = [sys.executable, ROOT / "examples/shared_cache.py", shared]
    text = ast.literal_eval(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    session, ids = onnxruntime.InferenceSession(source), np.array([text])
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    feeds = {
        spec.name: given[spec.name] if spec.name in given else np.zeros((1, spec.shape[1], 0, spec.shape[3]), "f")
        for spec in session.get_inputs()
    }
    assert session.run(["logits"], feeds)[0][0, 2:-1].argmax(-1).tolist() == text[3:] != []


def test_examples_run_unless_they_need_a_full_size_model(reader):
    reader.follow(
        "Text\n\n    optimize-model --no-verify model.onnx ran.onnx  # a comment\n"
        "    optimum-cli export onnx -m name export/ && optimize-model export/model.onnx large.onnx\n\n"
        "<!-- not run: why -->\n\n    optimize-model model.onnx marked.onnx\n\n"
        "```python\nopen('ran.txt', 'w').close()\n```\n\n```python\nopen('large.onnx', 'w').close()\n```\n"
    )
    assert {path.name for path in Path().glob("*.*")} - set(STAND_INS) == {"ran.onnx", "ran.txt"}


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        ("    optimize-model --flaot16 large.onnx out.onnx", "No such option"),
        ("    optimize-model --disable gellu large.onnx out.onnx", "--disable does not take"),
        ("    optimize-model --threads 2 model.onnx out.onnx", "pass --benchmark"),
        ("    python scripts/benchmark.py --laps 3", "has no flag --laps"),
        ("    pytest tests/nowhere.py", "no such tests"),
        ("    .venv/bin/pip install '.[cpu,tpu]'", "no such extras"),
        ("```python\nimport torch\nFusionOptions(half=True)\n```", "unexpected keyword argument 'half'"),
        ("```python\nfrom optimize_model import optimise\n```", "cannot import name"),
    ],
)
def test_a_wrong_example_is_caught(example, cause, reader):
    with pytest.raises(Exception, match=cause):
        reader.follow(f"Text\n\n{example}\n")
