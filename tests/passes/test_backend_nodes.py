"""ONNX's own node tests: each that ONNX Runtime passes as it is, it passes after optimization.

Each runs twice: with its inputs fed, and with them stored as constants, which exercises folding. The default is every
eighth test; `BACKEND_STRIDE=1 pytest tests/passes/test_backend_nodes.py` runs all.
"""

import os
import warnings

import numpy as np
import onnx
import pytest
from harness import session_of
from onnx.backend.test.loader import load_model_tests

from optimize_model.config import Config
from optimize_model.models.roles import read_signature
from optimize_model.passes.actions import Actions
from optimize_model.passes.rewriting import rewrite_model
from optimize_model.storage import load_model, stage

STRIDE = int(os.environ.get("BACKEND_STRIDE", 8))


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # their generators overflow on purpose
        return load_model_tests(kind="node")[::STRIDE]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def assert_close(got, want, case):
    if isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_close(*pair, case)
    elif want is None or want.dtype.kind in "OU":
        np.testing.assert_array_equal(got, want)
    else:
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol)


def failure(model, feed, case):
    try:
        assert_close(session_of(model).run(None, feed), list(map(as_array, case.data_sets[0][1])), case)
    except Exception as error:  # ONNX Runtime's errors have no common base
        return str(error) or repr(error)
    return None


def prepared(case, stored):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    values = [np.asarray(v) if isinstance(v, np.generic) else as_array(v) for v in case.data_sets[0][0]]
    feed = {spec.name: value for spec, value in zip(model.graph.input, values)}
    for spec in list(model.graph.input) if stored else ():
        if spec.type.HasField("tensor_type"):
            model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(spec.name), spec.name))
            model.graph.input.remove(spec)
            model.ir_version = max(model.ir_version, 4)
    return model, feed


def rounds_elsewhere(case, target, stored):
    """The CPU provider runs a chain of float16 nodes in float32, and these tests' tolerance counts on it.

    Folding rounds after each node, as the standard says, and the standard Attention has a float16 kernel.
    """
    is_half_chain = "_expanded" in case.name and ("float16" in case.name or "fp16" in case.name)
    return is_half_chain and (stored or (target == "onnx" and "attention" in case.name))


def optimize(model, target):
    loaded = load_model(model)
    result = rewrite_model(loaded, Actions(Config(target=target), read_signature(loaded)))
    with stage(result.model, None) as staged:
        return staged.to_proto()


@pytest.mark.parametrize(("target", "stored"), [("cpu", False), ("onnx", False), ("cpu", True)])
def test_what_passed_before_passes_after(cases, target, stored):
    passed, broken = 0, {}
    for case in cases:
        model, feed = prepared(case, stored)
        if not rounds_elsewhere(case, target, stored) and failure(model, feed, case) is None:
            passed += 1
            if reason := failure(optimize(model, target), feed, case):
                broken[case.name] = reason
    assert not broken
    assert passed > len(cases) / 4
