"""Real exports, whole: everything is fused, the results hold, and a second run changes nothing."""

import re

import onnx
import pytest
from harness import EXPORTS, all_nodes

from optimize_model import optimize

PATHS = sorted(EXPORTS.glob("*.onnx"))


def count(path, *op_types):
    return sum(node.op_type in op_types for node in all_nodes(onnx.load(path).graph))


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_export(path, target, tmp_path, capfd):
    first, second = tmp_path / "first.onnx", tmp_path / "second.onnx"
    result = optimize(path, first, target=target)
    assert result.verification.status == "passed" and result.verification.samples >= 2
    assert result.fully_optimized and capfd.readouterr() == ("", "")
    assert (result.attention.fused, count(first, "Softmax")) == (count(path, "Softmax", "Attention"), 0)
    optimize(first, second, target=target, verify=False)
    assert second.read_bytes() == first.read_bytes()


def test_the_docs_count_these_exports():
    page = (EXPORTS.parents[1] / "docs/models.md").read_text(encoding="utf-8")
    stated = re.search(r"(\d+) attention blocks in the (\d+) exports", page).groups()
    assert tuple(map(int, stated)) == (sum(count(path, "Softmax", "Attention") for path in PATHS), len(PATHS))
