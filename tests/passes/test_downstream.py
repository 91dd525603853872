"""ONNX Runtime's quantizers, with their default options, take what we write."""

import numpy as np
import onnx
import pytest
from harness import EXPORTS
from onnxruntime.quantization import CalibrationDataReader, quantize_dynamic, quantize_static

from optimize_model import optimize
from optimize_model.inputs.samples import Restrictions
from optimize_model.inputs.sampling import accepted_runs
from optimize_model.models.roles import read_signature
from optimize_model.runtime.session import Session
from optimize_model.storage import load_model


class Samples(CalibrationDataReader):
    def __init__(self, feeds):
        self._feeds = iter(feeds)

    def get_next(self):
        return next(self._feeds, None)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    "name", ["bert-optimum-eager-op14", "vit-dynamo-sdpa-op20", "gpt2-optimum-eager-op14", "llama-optimum-sdpa-op18"]
)
def test_the_result_can_be_quantized(tmp_path, name, static):
    fused, quantized = tmp_path / "fused.onnx", tmp_path / "quantized.onnx"
    optimize(EXPORTS / f"{name}.onnx", fused, verify=False, require_fused=True)
    runs, _ = accepted_runs(Session(fused), read_signature(load_model(fused)), Restrictions())
    sample, expected = runs[0]
    if static:
        quantize_static(fused, quantized, Samples([sample.feeds]))
    else:
        quantize_dynamic(fused, quantized)
    operators = " ".join(node.op_type for node in onnx.load(quantized).graph.node)
    assert "QuantizeLinear" in operators and "Attention" in operators
    want, got = (next(iter(outputs.values())).ravel() for outputs in (expected, Session(quantized).run(sample.feeds)))
    assert np.corrcoef(want, got)[0, 1] > 0.95
