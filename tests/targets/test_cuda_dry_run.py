"""Our outputs on the real CUDA provider, over stand-in libraries: placement, load-time fusions, input checks and the
choice of kernel are real, and no number is. CUDA_DRY_RUN holds the command that does this; `.ci/run` sets it.
"""

import functools
import json
import os
import shlex
import subprocess

import numpy as np
import onnx
import pytest
from expert_graphs import experts_model
from harness import EXPORTS, rewritten
from qdq_graphs import qdq_model
from recurrence_graphs import CONV_CONTINUED, MAMBA_STEP, conv_layer, delta_chunks, delta_layer, mamba_layer
from small_graphs import graph

from optimize_model.targets.operators import OPERATORS

pytestmark = pytest.mark.skipif(not os.environ.get("CUDA_DRY_RUN"), reason="CUDA_DRY_RUN is not set")

HALF = {"float16": True}
RIGHT = HALF | {"assume_right_padding": True}
PACKED = {"remove_padding": True, "assume_right_padding": True}


def geglu():
    body = "p = MatMul(x, W4x2560); b = Add(p, W2560); l, r = Split<axis = -1, num_outputs = 2>(b); g = Gelu(r);"
    return graph("float[B,8,4] x", body + "y = Mul(g, l); y2 = Gelu(x); a = Add(x, W4); y3 = Add(a, y2)", 20)


def int8_layers():
    def layers(net, x):
        attended = net.rounded(net.attention(x))
        activated = net.rounded(net.add(f"Gelu({net.rounded(net.linear(attended))})"))
        return net.add(f"LayerNormalization({activated}, {{}}, {{}})", net.vector(), net.vector())

    return qdq_model(layers, length=16)


# Name: the export or a maker of a model, the options, and the compute capability.
CASES = {
    "bert": ("bert-optimum-eager-op14", HALF, 80),
    "bert by lengths": ("bert-dynamo-sdpa-op20", RIGHT, 75),
    "bert packed": ("bert-optimum-eager-op14", PACKED | HALF, 80),
    "bert packed in float32": ("bert-optimum-eager-op14", PACKED, 75),
    "bart": ("bart-optimum-sdpa-op18-decoder_merged", HALF, 80),
    "bart by lengths": ("bart-optimum-sdpa-op18-decoder_merged", RIGHT, 90),
    "gpt2 in float32": ("gpt2-optimum-eager-op14", {}, 80),
    "gpt2 at opset 18": ("gpt2-optimum-eager-op14", HALF | {"opset": 18}, 90),
    "llama in int8": ("llama-optimum-sdpa-op18", RIGHT | {"quantize": "int8"}, 80),
    "gpt2 in int4": ("gpt2-optimum-eager-op14", RIGHT | {"quantize": "int4"}, 80),
    "llama at opset 18": ("llama-optimum-sdpa-op18", RIGHT | {"opset": 18}, 80),
    "llama without a cache": ("llama-dynamo-sdpa-op20", RIGHT, 80),
    "gemma2": ("gemma2-optimum-eager-op18", RIGHT, 75),
    "t5": ("t5-optimum-eager-op18-decoder_with_past", HALF, 80),
    "swin": ("swin-optimum-eager-op18", HALF, 80),
    "unet": ("unet-torchscript-sdpa-op17", HALF, 80),
    "experts": (lambda: experts_model(router="biased sigmoid", activation="clamped", shape="B,8"), HALF, 80),
    "experts in int8": (lambda: experts_model(shape="B,8", sizes=(64, 24)), HALF | {"quantize": "int8"}, 80),
    "geglu": (geglu, {}, 80),
    "gated delta rule": (lambda: delta_layer(delta_chunks(), length=5), HALF, 75),
    "Mamba2": (lambda: mamba_layer(MAMBA_STEP, length=1), {}, 80),
    "short convolution": (lambda: conv_layer(CONV_CONTINUED, length=16), HALF, 80),
    "qordered": (int8_layers, {"qordered": True}, 80),
}
# What inputs may hold and no rule writes; and RemovePadding, which reads its output's size from the device.
NOT_RUN = {
    "ms.FusedMatMul",
    "ms.QAttention",
    "ms.QuantizeWithOrder",
    "ms.DequantizeWithOrder",
    "ms.GatherBlockQuantized",
    "ms.RemovePadding",
}


@functools.cache
def written(name):
    source, options, _ = CASES[name]
    return rewritten(source() if callable(source) else EXPORTS / f"{source}.onnx", "cuda", **options)


def with_all_tokens_kept(model):
    """The stand-in device would count no tokens, so RemovePadding gives way to nodes of the same shapes."""
    model, nodes, make = onnx.ModelProto.FromString(model.SerializeToString()), [], onnx.helper.make_node
    zero = onnx.numpy_helper.from_array(np.zeros(1, np.int32))
    for node in model.graph.node:
        if node.op_type != "RemovePadding":
            nodes.append(node)
            continue
        (x, lengths), (tokens, offsets, cumulative, _) = node.input, node.output
        nodes += [
            make("Flatten", [x], [tokens], axis=2),
            make("Shape", ["attention_mask"], ["mask_shape"]),
            make("ConstantOfShape", ["mask_shape"], [offsets], value=zero),
            make("Constant", [], ["start"], value=zero),
            make("Concat", ["start", lengths], [cumulative], axis=0),
        ]
    model.graph.CopyFrom(
        onnx.helper.make_graph(
            nodes,
            "g",
            model.graph.input,
            model.graph.output,
            model.graph.initializer,
            value_info=model.graph.value_info,
        )
    )
    return model


@pytest.mark.parametrize("name", CASES)
def test_it_runs_at_every_shape_on_the_kernels_that_the_report_names(name, tmp_path):
    (source, options, sm), result = CASES[name], written(name)
    onnx.save(with_all_tokens_kept(result.model), path := tmp_path / "model.onnx")
    against = ["--queries", "16"] if callable(source) else ["--against", EXPORTS / f"{source}.onnx"]
    command = [*shlex.split(os.environ["CUDA_DRY_RUN"]), path, "--json", "--sm", str(sm), "--past", "0,3", *against]
    outcome = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    assert (outcome["failures"], outcome["memcpy"]) == ([], 0)
    unfused = any(kernel.endswith(":math") for kernel in outcome["kernels"])
    assert unfused != all(kernel.always_fused for kernel in result.blocks.kernels) or sm == 90
    assert not (unfused and options.items() >= RIGHT.items())


@pytest.mark.parametrize("name", ["gpt2-optimum-eager-op14", "gemma2-optimum-eager-op18"])
def test_a_decoder_for_genai_takes_flash_attention_and_no_host_copy(name, tmp_path):
    onnx.save(rewritten(EXPORTS / f"{name}.onnx", "cuda", genai=True, **HALF).model, path := tmp_path / "model.onnx")
    command = [*shlex.split(os.environ["CUDA_DRY_RUN"]), path, "--json", "--past", "0,3", "--queries", "1,13"]
    outcome = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    assert (outcome["failures"], outcome["memcpy"], list(outcome["kernels"])) == ([], 0, ["GroupQueryAttention:flash"])


def test_the_cases_cover_every_operator_that_is_written_for_cuda():
    held = {("ms." if node.domain else "") + node.op_type for name in CASES for node in written(name).model.graph.node}
    assert {name for name, record in OPERATORS.items() if record.cuda} - held - NOT_RUN == set()
