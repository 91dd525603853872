"""Graphs of a line or two, for tables of cases.

    graph("float[B,4] x", "a = Mul(x, 2.0); y = Reshape(a, [0, 2, 2])")

Operands may be written in place: integers (int64), floats (float32; `0.5h` is float16), `true` and `false`, lists of
these, and random weights such as `W4x8` (`H4x8` is float16, `P4` is positive). Values named `y...` are the outputs.
"""

import ast
import re
from collections import Counter

import numpy as np
import onnx
from harness import SIZES, feeds_for, model_of, optimized, session_of

WITH_EMPTY = (*SIZES, {"B": 0, "S": 2, "P": 1}, {"B": 2, "S": 0, "P": 1})

_NUMBER = r"(?:-?(?:\d[\d.]*(?:e-?\d+)?|inf)h?|true|false)"
_OPERAND = re.compile(rf"(?<=[(,]) *(\[(?:[^()=\[\]]|\[+[^()=\[\]]*\]+)*\]|{_NUMBER}|[WHP]\d[\dx]*)(?= *[,)])")


def _constant(text, rng):
    if text[0] in "WHP":
        data = rng.standard_normal([int(size) for size in text[1:].split("x")])
        return (np.abs(data) + 0.5 if text[0] == "P" else data).astype(np.float16 if text[0] == "H" else np.float32)
    literal = text.replace("h", "").replace("inf", "1e999").replace("true", "True").replace("false", "False")
    data = np.array(ast.literal_eval(literal))
    if data.dtype.kind == "f" and data.size:
        return data.astype(np.float16 if "h" in text else np.float32)
    return data if data.dtype.kind == "b" else data.astype(np.int64)


def graph(inputs, body, opset=18, sizes=SIZES[-1], **weights):
    rng = np.random.default_rng(0)

    def name_constant(match):
        weights[name := f"stored{len(weights)}"] = _constant(match[1], rng)
        return name

    def name_constants(call):
        return _OPERAND.sub(name_constant, call[0])

    body = re.sub(r"(?<=[\w>])\([^()]*\)", name_constants, body).replace(";", "\n")
    outputs = sorted(set(re.findall(r"\by\d?\b", body)))
    model = model_of(f"g ({inputs}) => ({', '.join(outputs)}) {{ {body} }}", opset, **weights)
    results = session_of(model).run(None, feeds_for(model, sizes))
    for output, result in zip(model.graph.output, results):
        dtype = onnx.helper.np_dtype_to_tensor_dtype(result.dtype)
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, dtype, [None] * result.ndim))
    return model


def _spiked(feed):
    """The same inputs with a NaN and both infinities among the floats."""
    feed = {name: data.copy() for name, data in feed.items()}
    for offset, data in enumerate(feed.values()):
        if data.dtype.kind == "f" and data.size > 12:
            data.flat[[offset, data.size // 2 + offset, -1 - offset]] = np.nan, np.inf, -np.inf
    return feed


def accepts(session, feed):
    try:
        session.run(None, feed)
    except Exception:  # ONNX Runtime's errors have no common base
        return False
    return True


def accepted_feeds(model, *, special=True, empty=True):
    """Inputs of several sizes, empty ones too, as far as the model runs on them."""
    feeds, session = [feeds_for(model, sizes) for sizes in (WITH_EMPTY if empty else SIZES)], session_of(model)
    accepted = [feed for feed in feeds + ([_spiked(feeds[1])] if special else []) if accepts(session, feed)]
    assert len(accepted) >= 2
    return accepted


def simplified(inputs, body, opset=18, *, special=True, empty=True, **options):
    """Optimizes such a graph, and compares the results on every accepted input."""
    model = graph(inputs, body, opset)
    half = "float16" in inputs or "to=10" in body
    feeds = accepted_feeds(model, special=special, empty=empty)
    return optimized(model, feeds=feeds, tolerance=2e-3 if half else 1e-5, **options)


def ops(text):
    return Counter(text.split())
