"""Command lines written for `python -m onnxruntime.transformers.optimizer`."""

import onnx
import pytest
from command import call, reported, small
from harness import BERT
from storage_models import listing, save

SWITCHES = """
only_onnxruntime use_gpu float16 input_int32 use_external_data_format convert_attribute convert_to_packing_mode
disable_symbolic_shape_infer verbose disable_attention use_multi_head_attention use_mask_index use_raw_attention_mask
no_attention_mask disable_rotary_embeddings disable_layer_norm disable_skip_layer_norm disable_bias_skip_layer_norm
disable_embed_layer_norm disable_gelu disable_bias_gelu enable_gelu_approximation enable_gemm_fast_gelu
disable_shape_inference disable_group_norm disable_skip_group_norm use_group_norm_channels_first disable_nhwc_conv
disable_packed_qkv disable_packed_kv disable_bias_add disable_bias_splitgelu
"""
TYPES = (
    "bart bert bert_keras bert_tf clip conformer gpt2 gpt2_tf gpt_neox mmdit phi qwen3 sam2 swin t5 tnlr unet vae vit"
)


@pytest.fixture
def paths(tmp_path):
    return ["--input", save(small(), tmp_path / "in.onnx"), f"--output={tmp_path / 'out.onnx'}"]


def test_a_usual_script(tmp_path):
    output = tmp_path / "new" / "model.onnx"
    flags = "--model_type BERT --num_heads=0 --hidden 0 --opt_level 1 --use_external --disable_bias_gelu"
    outcome = call("--input", BERT, "--output", output, *flags.split())
    assert outcome.exit_code == 0 and outcome.stderr.startswith("warning: --opt_level does nothing here")
    assert listing(output.parent) == ["model.onnx", "model.onnx.data"]
    operators = {node.op_type for node in onnx.load(output).graph.node}
    assert {"Attention", "Gelu"} <= operators and "BiasGelu" not in operators


def test_multi_head_attention(tmp_path):
    flags = ["--input", BERT, "--dry-run", "--use_multi_head_attention"]
    assert reported(tmp_path, *flags)["models"][0]["result"]["after"]["operators"]["MultiHeadAttention"] == 2


@pytest.mark.parametrize("switch", SWITCHES.split())
def test_each_switch_sets_an_option_or_says_why_not(tmp_path, paths, switch):
    plain, flagged = (reported(tmp_path, *paths, "--no-verify", *extra) for extra in ([], [f"--{switch}"]))
    # These two print more, and ask for what is done anyway.
    if plain["options"] == flagged["options"] and switch not in ("verbose", "use_raw_attention_mask"):
        assert call(*paths, f"--{switch}").stderr.startswith(f"warning: --{switch} does nothing here: ")


def test_each_model_type(paths):
    assert [call(*paths, "--no-verify", "--model_type", name).exit_code for name in TYPES.split()] == [0] * 19


@pytest.mark.parametrize(
    ("flags", "option", "value"),
    [
        ("--use_gpu", "target", "cuda"),
        ("--use_gpu --provider tensorrt", "target", "onnx"),
        ("--use_gpu --provider other", "target", "cuda"),
        ("--provider cuda", "target", "cpu"),
        ("--use_gpu --convert_to_packing_mode", "assume_right_padding", True),
        ("--use_mask_index", "assume_right_padding", True),
        ("--use_mask_index --use_raw_attention_mask", "assume_right_padding", False),
        ("--disable gelu --disable_attention", "disable", ["attention", "gelu"]),
        ("--num_head=4", "num_heads", 4),
    ],
)
def test_meanings(tmp_path, paths, flags, option, value):
    assert reported(tmp_path, *paths, *flags.split())["options"][option] == value


@pytest.mark.parametrize("flags", ["--disable_b", "--opt_level 7", "other.onnx"])
def test_wrong_usage(paths, flags):
    assert call(*paths, *flags.split()).exit_code == 2
