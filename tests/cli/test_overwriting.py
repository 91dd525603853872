"""No path that the command writes may be a file that it reads."""

import numpy as np
import onnx
import pytest
from command import call, refusal, small


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (tmp_path / "e", tmp_path / "e/e"):
        folder.mkdir()
        onnx.save(small(), folder / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "e/config.json").write_text("{}")
    (tmp_path / "link").symlink_to("e")
    np.savez("own.npz", x=np.ones((2, 32), np.float32))
    return tmp_path


@pytest.mark.parametrize(
    "words",
    [
        "e/m.onnx e/weights",
        "e/m.onnx link/../e/./weights",
        "e/m.onnx own.npz --sample-inputs own.npz",
        "e/m.onnx out.onnx --report link/weights",
        "e/m.onnx out.onnx --external-data --report out.onnx_data",
        "e out --report e/config.json",
        "e out --report e/e/weights",
        "e out --report out/config.json",
        "e .",
    ],
)
def test_it_is_refused(export, words):
    before = contents(export)
    assert "would overwrite" in refusal(call(*words.split()), 2)
    assert contents(export) == before


def test_a_side_file_takes_another_name_than_the_samples(export):
    (export / "own.npz").rename(samples := export / "out.onnx_data")
    before = samples.read_bytes()
    assert call("e/m.onnx", "out.onnx", "--external-data", "--sample-inputs", samples).exit_code == 0
    assert samples.read_bytes() == before and onnx.load("out.onnx").graph.initializer


def test_a_model_and_a_report_may_replace_themselves(export):
    assert call("e/m.onnx", "e/m.onnx").exit_code == 0
    assert [call("e/e", "--dry-run", "--report", "e/e/report.json").exit_code for _ in range(2)] == [0, 0]
