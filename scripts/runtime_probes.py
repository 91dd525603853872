"""One-node models of every fused operator that is written for the CPU, in each form and at several sizes."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from optimize_model.targets.oldest import GATE_DOMAIN
from optimize_model.targets.releases import LIMITS

HEADS, SIZE = 4, 16
WIDTH = HEADS * SIZE
SIZES = [(1, 5, 0), (3, 5, 0), (3, 1, 6), (1, 4, 6), (3, 4, 6)]  # batch, new tokens, past
rng = np.random.default_rng(0)


class Probe(NamedTuple):
    title: str
    model: onnx.ModelProto
    feeds: dict[str, np.ndarray]


class Stored(np.ndarray):
    """An input that is an initializer."""


def floats(*dims: int) -> np.ndarray:
    return rng.standard_normal(dims).astype(np.float32)


def weight(*dims: int) -> np.ndarray:
    return (floats(*dims) / 4).view(Stored)


def probe(name: str, inputs: list, outputs: str = "y", opset: int = 18, **attributes: object) -> Probe:
    domain, _, op_type = name.rpartition(".")
    names = ["" if value is None else f"x{slot}" for slot, value in enumerate(inputs)]
    given = {name: value for name, value in zip(names, inputs) if name}
    feeds = {name: value for name, value in given.items() if not isinstance(value, Stored)}
    node = helper.make_node(op_type, names, outputs.split(","), domain=domain and "com.microsoft", **attributes)
    graph = helper.make_graph(
        [node],
        "probe",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for n, v in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
        [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in given.items() if name not in feeds],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    title = f"{name}({', '.join('x'.join(map(str, np.shape(value))) for value in inputs)}) {attributes}"
    return Probe(title, helper.make_model(graph, opset_imports=imports, ir_version=10), feeds)


def attention(batch: int, length: int, past: int) -> Iterator[Probe]:
    total, cached = length + past, "y,keys,values"
    mask = (rng.random((batch, total)) < 0.7).astype(np.int32) | (np.arange(total) == 0)
    biases = [None, *(floats(rows, heads, length, total) for rows in {1, batch} for heads in (1, HEADS))]
    query, every, pasts = (
        floats(batch, length, WIDTH),
        floats(batch, total, WIDTH),
        [floats(batch, HEADS, past, SIZE)] * 2,
    )
    for bias, keys, causal in itertools.product(biases, (None, mask), (0, 1)):
        said = {"num_heads": HEADS, "unidirectional": causal}
        yield probe(
            "ms.MultiHeadAttention", [query, -query, query, weight(3 * WIDTH), keys, bias, *pasts], cached, **said
        )
        if not past:
            yield probe("ms.Attention", [query, weight(WIDTH, 3 * WIDTH), weight(3 * WIDTH), keys, None, bias], **said)
        if not past or not causal:
            yield probe("ms.MultiHeadAttention", [query, every, -every, None, keys, bias], **said)
    new, pasts = floats(batch, length, WIDTH // 2), [floats(batch, 2, past, SIZE)] * 2
    lengths = [np.full(batch, total - 1, np.int32), np.int32([total]), None, None, None]
    counts = [*[None] * 4, np.full(batch, length, np.int32)] if past and batch > 1 and length > 1 else []
    extras = [{}, {"softcap": 2.0}, {"local_window_size": 3}, *([] if past else [{"causal": 0}])]
    for bias, sinks, extra in itertools.product(biases[:2], (None, floats(HEADS)), extras):
        inputs = [query, new, -new, *(pasts if past else [None, None]), *lengths, bias, sinks, *counts]
        while inputs[-1] is None:
            inputs.pop()
        yield probe("ms.GroupQueryAttention", inputs, cached, num_heads=HEADS, kv_num_heads=2, **extra)
    hiding = np.where(mask[:, None, None].repeat(length, 2), 0, -1e30).astype(np.float32)
    blind = np.where(np.arange(length)[:, None] == 0, -np.inf, hiding).astype(np.float32)
    for bias, extra in itertools.product([*biases, hiding, blind], ({}, {"softcap": 2.0}, {"is_causal": 1})):
        inputs = [query, new, -new, bias if bias is None else bias.view(Stored), *pasts]
        yield probe("Attention", inputs, cached, 23, q_num_heads=HEADS, kv_num_heads=2, **extra)
    inputs = [query, every, -every, None, None, None, mask.sum(1)]
    yield probe("Attention", inputs, "y", 24, q_num_heads=HEADS, kv_num_heads=HEADS)


def layers(batch: int, length: int) -> Iterator[Probe]:
    x, vector, ids = floats(batch, length, WIDTH), weight(WIDTH), rng.integers(0, 9, (batch, length), np.int32)
    for half, said in ((8, {}), (8, {"interleaved": 1}), (4, {"rotary_embedding_dim": 8})):
        for positions in (np.array([0]), ids.astype(np.int64)):
            yield probe("ms.RotaryEmbedding", [x, positions, floats(9, half), floats(9, half)], num_heads=HEADS, **said)
        yield probe(
            "RotaryEmbedding", [x, *(floats(batch, length, half) for _ in "cs")], "y", 23, num_heads=HEADS, **said
        )
    for skip, bias in itertools.product((-x / 2, floats(1, length, WIDTH)), ([], [weight(WIDTH)])):
        yield probe("ms.SkipLayerNormalization", [x, skip, vector, vector, *bias], "y,,,sum")
        yield probe("ms.SkipSimplifiedLayerNormalization", [x, skip, vector, *bias], "y,,,sum")
    tables = [weight(9, WIDTH) for _ in range(3)]
    yield probe("ms.EmbedLayerNormalization", [ids, ids, *tables, vector, vector, None, ids[:1]], "y,count,sum")
    yield probe("RMSNormalization", [x, vector], "y", 23)
    yield probe("LayerNormalization", [x, vector])
    yield probe("Gelu", [x], "y", 20, approximate="tanh")
    yield from (probe(name, [x]) for name in ("ms.Gelu", "ms.QuickGelu"))
    yield from (probe(name, [x, vector]) for name in ("ms.BiasGelu", "ms.FastGelu"))
    codes = rng.integers(0, 255, (WIDTH, 4, 16), np.uint8).view(Stored)
    yield probe(
        "ms.MatMulNBits", [x, codes, weight(WIDTH, 4)], K=WIDTH, N=WIDTH, bits=8, block_size=16, accuracy_level=4
    )
    yield probe("ms.DynamicQuantizeMatMul", [x, rng.integers(-64, 64, (WIDTH, WIDTH), np.int8).view(Stored), vector])


def recurrences(batch: int, length: int) -> Iterator[Probe]:
    x, gates = floats(batch, length, WIDTH), rng.random((batch, length, HEADS), np.float32)
    for groups, past, rate in itertools.product((1, 2, HEADS), (None, floats(batch, HEADS, 8, SIZE)), ([], [gates])):
        keys = floats(batch, length, groups * 8) / 3
        said = {"q_num_heads": groups, "kv_num_heads": HEADS, "update_rule": "gated_delta" if rate else "gated"}
        yield probe("ms.LinearAttention", [-keys, keys, x, past, -gates, *rate], "y,state", scale=1.0, **said)
    for past in ([], [floats(batch, WIDTH, 4)]):
        inputs = [floats(batch, WIDTH, length), weight(WIDTH, 1, 5), weight(WIDTH), *past]
        yield probe("ms.CausalConvWithState", inputs, "y,state")
    yield probe("ms.GatedRMSNorm", [x, weight(SIZE), -x], activation="silu", epsilon=1e-6)


def experts(batch: int, length: int) -> Iterator[Probe]:
    x, logits = floats(batch, length, WIDTH), floats(batch * length, 4)
    logits[logits < np.sort(logits)[:, 2:3]] = -np.inf
    swiglu = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.7, "activation_beta": 1.0}
    blocks = {"expert_weight_bits": 4, "block_size": 32, "accuracy_level": 4}
    plain = [{"activation_type": name} for name in ("relu", "silu", "gelu", "identity")]
    for said in (swiglu, swiglu | {"swiglu_limit": 2.0}, *plain):
        shapes, said = [(4, 32 if said in plain else 64, WIDTH), (4, WIDTH, 32)], said | {"k": 2}
        layers = [part for dims in shapes for part in (weight(*dims), weight(*dims[:2]))]
        yield probe("ms.MoE", [x, logits, *layers], normalize_routing_weights=1, **said)
        codes = [rng.integers(0, 255, (*dims[:2], dims[2] // 2), np.uint8).view(Stored) for dims in shapes]
        scales = [weight(*dims[:2], dims[2] // 32) for dims in shapes]
        inputs = [x, logits, codes[0], scales[0], layers[1], codes[1], scales[1], layers[3]]
        yield probe("ms.QMoE", inputs, normalize_routing_weights=1, **blocks, **said)


def limits() -> Iterator[Probe]:
    """Each opset and IR version; and each mark, which must load exactly where its opset does."""
    newest = LIMITS[max(LIMITS)]
    for opset in range(21, newest.opset + 1):
        yield probe("Relu", [floats(2)], opset=opset)
    for version in range(10, newest.ir_version + 1):
        (found := probe("Relu", [floats(2)])).model.ir_version = version
        yield found._replace(title=f"IR version {version}")
    for most in LIMITS.values():
        (found := probe("Relu", [floats(2)])).model.opset_import.append(helper.make_opsetid(GATE_DOMAIN, most.opset))
        yield found._replace(title=f"the mark {most.opset}")


def probes() -> Iterator[Probe]:
    for batch, length, past in SIZES:
        yield from attention(batch, length, past)
        yield from layers(batch, length)
        yield from recurrences(batch, length)
        yield from experts(batch, length)
    yield from limits()
