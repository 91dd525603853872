import os
import subprocess
import sys

import onnx
import pytest
from command import call, refusal, reported, small, start, unfusable
from data_files import translator
from harness import BERT, EXPORTS
from storage_models import listing, save

from optimize_model import __version__


@pytest.fixture
def source(tmp_path):
    return save(small(), tmp_path / "in.onnx")


def test_the_main_job(tmp_path):
    outcome = call("--type", "bert", BERT, tmp_path / "out.onnx")
    assert (outcome.exit_code, outcome.stderr) == (0, "") and "\x1b" not in outcome.stdout
    rows = [line.replace("│", " ").split() for line in outcome.stdout.splitlines()]
    assert ["SkipLayerNormalization", "0", "4"] in rows and ["attention:", "2", "of", "2", "fused"] in rows
    assert "verified: largest difference" in outcome.stdout and "rules:" not in outcome.stdout
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)


def test_help_loads_nothing_heavy_and_hides_the_drop_in():
    command = [sys.executable, "-X", "importtime", "-m", "optimize_model", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {"numpy", "onnx", "onnx_ir", "rich"} & {line.split()[-1] for line in done.stderr.splitlines()}
    assert "--num-heads" in done.stdout and "--num_heads" not in done.stdout
    assert call("--version").stdout == f"optimize-model {__version__}\n"


def test_listed_rules_can_be_disabled_and_are_counted(source):
    listed = dict(line.split(maxsplit=1) for line in call("--list-passes").stdout.splitlines())
    assert all(reason.endswith(".") for reason in listed.values())
    assert {"gelu-approximation", "gemm-fast-gelu", "qordered", "nhwc-conv", "attention-by-sequence"} <= set(listed)
    assert "rules: drop-identity 1, simplify-cast 1\n" in call(source, "--dry-run", "-v").stdout
    assert "rules: none fired" in call(source, "--dry-run", "-v", "--disable", ",".join(listed)).stdout
    assert "--list-passes" in refusal(call(source, "--dry-run", "--disable=nothing"), 2)


def test_the_json_report(tmp_path, source):
    report = reported(tmp_path, source, tmp_path / "out.onnx", "--disable", "simplify-cast", "--gelu-approximation")
    assert (report["schema"], report["version"], report["exit_status"]) == (1, __version__, 0)
    assert (report["options"]["disable"], report["options"]["target"]) == (["simplify-cast"], "cpu")
    (entry,) = report["models"]
    assert (entry["input"], entry["written"], entry["error"]) == (str(source), True, None)
    result = entry["result"]
    assert result["before"]["operators"] == {"Cast": 1, "Identity": 1, "MatMul": 1, "Relu": 1}
    assert result["after"]["size"] == (tmp_path / "out.onnx").stat().st_size
    assert result["verification"]["status"] == "passed" and list(result["changes"]) == ["--gelu-approximation"]
    documented = (EXPORTS.parents[1] / "docs" / "python-api.md").read_text()
    for field in (*report, *entry, *result, *result["after"], *result["verification"]):
        assert f"`{field}`" in documented


def test_an_unmet_gate_is_reported_with_the_block(tmp_path):
    source = save(unfusable(), tmp_path / "in.onnx")
    report = reported(tmp_path, source, tmp_path / "out.onnx", "--require-fused")
    (entry,) = report["models"]
    assert (entry["exit_status"], entry["written"], entry["result"]["fully_optimized"]) == (4, False, False)
    (block,) = entry["result"]["attention"]["left"]
    assert "weights" in block["node"] and block["reason"] in call(source, "--dry-run").stdout
    assert listing(tmp_path) == ["in.onnx", "report.json"]


def test_quiet_dry_and_unverified_runs(tmp_path, source):
    outcome = call(source, tmp_path / "out.onnx", "--dry-run", "-q")
    assert (outcome.exit_code, outcome.output, listing(tmp_path)) == (0, "", ["in.onnx"])
    shown = call(source, tmp_path / "out.onnx", "--no-verify").stdout
    assert "unverified: verification was turned off" in shown and "largest difference" not in shown


def test_float16_for_the_cpu_gets_a_line_and_a_warning(source):
    outcome = call(source, "--dry-run", "--float16-io")
    assert "--float16: " in outcome.stdout and "--float16-io: " in outcome.stdout
    assert "does not speed up the CPU" in outcome.stderr
    assert call(source, "--dry-run", "--float16", "--target", "cuda").stderr == ""


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (BERT.read_bytes()[:50_000], "truncated"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04archive", "PyTorch checkpoint"),
        (small(99).SerializeToString(), "opset 99"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line_and_leaves_the_output(tmp_path, content, cause):
    source, output = tmp_path / "in.onnx", tmp_path / "out.onnx"
    if content is not None:
        source.write_bytes(content)
    output.write_bytes(b"old")
    outcome = call(source, output)
    assert cause in refusal(outcome, 1) and outcome.stdout == "" and output.read_bytes() == b"old"


def test_unusable_paths_stop_before_a_model_is_written(tmp_path, source):
    output = tmp_path / "out.onnx"
    assert "create the folder" in refusal(call(source, tmp_path / "no" / "out.onnx"), 1)
    assert "directory" in refusal(call(source, tmp_path), 1)
    assert "create the folder" in refusal(call(source, output, "--report", tmp_path / "no" / "r.json"), 1)
    assert "would overwrite" in refusal(call(source, output, "--report", source), 2)
    assert "sample inputs" in refusal(call(source, output, "--sample-inputs", tmp_path / "none.npz"), 1)
    assert [call(*words).exit_code for words in ([], [source], [source, ""], ["", output])] == [2] * 4
    assert listing(tmp_path) == ["in.onnx"] and onnx.load(source) == small()


@pytest.mark.parametrize("external", [False, True])
def test_unusual_names_and_the_output_as_the_input(tmp_path, external):
    (folder := tmp_path / "my [bold] modèles").mkdir()
    path = save(small(), folder / "模型 (1) :smile:.onnx", external=True)
    outcome = call(path, path, *["--external-data"][:external])
    assert f"written: {path} in" in outcome.stdout and len(listing(folder)) == 1 + external
    assert [node.op_type for node in onnx.load(path).graph.node] == ["MatMul", "Relu"]


def test_names_from_a_model_stay_text(tmp_path):
    model = unfusable()
    model.graph.node[1].name = "[/red]\x1b[2J\nerror: made up"
    model.graph.node.append(onnx.helper.make_node("[link=x]\x07", ["y"], ["z"], domain="com.microsoft"))
    model.graph.output[0].name = "z"
    shown = call(save(model, tmp_path / "in.onnx"), "--dry-run", "-v").output
    assert r"[/red]\x1b[2J\nerror: made up" in shown and r"[link=x]\x07" in shown
    assert all(line.isprintable() for line in shown.split("\n"))


def test_a_fault_of_ours_is_one_line(tmp_path, source, monkeypatch):
    monkeypatch.setattr("optimize_model.search.candidate.rewrite_model", lambda *arguments, **keywords: {}["key"])
    assert "internal error at search/candidate.py" in refusal(call(source, tmp_path / "out.onnx"), 1)
    assert listing(tmp_path) == ["in.onnx"]


def test_the_bytes_depend_on_neither_the_process_nor_the_terminal(tmp_path):
    """The first process has an ASCII terminal, and nobody reads what the second prints."""
    source = EXPORTS / "llama-optimum-sdpa-op18.onnx"
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    first, second = (
        start(source, tmp_path / f"é{seed}.onnx", "--no-verify", env=environment | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    second.stdout.close()
    assert r"\xe91.onnx" in first.communicate()[0] and second.stderr.read() == ""
    assert first.wait() == second.wait() == 0
    assert (tmp_path / "é1.onnx").read_bytes() == (tmp_path / "é2.onnx").read_bytes()


def test_the_graphs_of_a_job_share_one_screen(tmp_path):
    folder = translator(tmp_path / "export")
    shown = call(folder, tmp_path / "out").stdout
    assert len(shown.splitlines()) <= 24 and "attention: 10 of 10 fused" in shown and shown.count("verified:") == 1
    assert call(folder, "--dry-run", "--no-verify", "-v").stdout.count("attention:") == 2
