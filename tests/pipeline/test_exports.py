"""Real exports, whole: everything is fused, the results hold, and a second run changes nothing."""

import pytest
from harness import EXPORTS

from optimize_model import optimize


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize("path", sorted(EXPORTS.glob("*.onnx")), ids=lambda path: path.stem)
def test_export(path, target, tmp_path):
    first, second = tmp_path / "first.onnx", tmp_path / "second.onnx"
    result = optimize(path, first, target=target)
    assert result.verification.status == "passed"
    assert result.fully_optimized
    optimize(first, second, target=target, verify=False)
    assert second.read_bytes() == first.read_bytes()
