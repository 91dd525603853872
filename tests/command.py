"""Calls the command: in this process where that will do, since starting one costs a second."""

import json
import subprocess
import sys

from click.testing import CliRunner
from harness import model_of

from optimize_model.cli import main

COMMAND = [sys.executable, "-m", "optimize_model"]


def call(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def start(*arguments, **keywords):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **pipes | keywords)


def reported(folder, *arguments):
    """The JSON report of a call."""
    outcome = call(*arguments, "--report", folder / "report.json")
    report = json.loads((folder / "report.json").read_text())
    assert report["exit_status"] == outcome.exit_code
    return report


def refusal(outcome, status):
    """The one line of a call that failed."""
    assert outcome.exit_code == status
    (line,) = outcome.stderr.splitlines()
    assert line.startswith("error: ")
    return line


def small(opset=18):
    """One weight, and a node for each of two rules to remove."""
    body = "a = Identity(x) b = MatMul(a, w) c = Cast<to = 1>(b) y = Relu(c)"
    return model_of(f"g (float[B,32] x) => (float[B,32] y) {{ {body} }}", opset, w=(32, 32))


def unfusable():
    """Attention whose softmax runs over the queries."""
    return model_of("""
    g (float[B,2,S,4] q, float[B,2,4,S] k, float[B,2,S,4] v) => (float[B,2,S,4] y) {
        scores = MatMul(q, k)
        weights = Softmax<axis = 2>(scores)
        y = MatMul(weights, v)
    }""")


def endless():
    """A model that never finishes, which holds the command in verification with its result staged."""
    return model_of("""
    g (float[1] x) => (float[1] y) <bool always = {1}> {
        y = Loop("", always, x) <body = b (int64 i, bool go, float[1] v) => (bool on, float[1] w) {
            on = Identity(go)
            w = Neg(v)
        }>
    }""")
