"""Translates the flags of `python -m onnxruntime.transformers.optimizer`. `--float16` and `--verbose` are shared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from .paths import path

# Flag: the argument of ours that takes its value, and its type; None for a switch.
_RENAMED: dict[str, tuple[str, Any]] = {
    "input": ("source", path),
    "output": ("output", path),
    "model_type": ("model_type", str),
    "num_heads": ("num_heads", int),
    "hidden_size": ("hidden_size", int),
    "input_int32": ("input_int32", None),
    "convert_to_packing_mode": ("remove_padding", None),
    "enable_gelu_approximation": ("gelu_approximation", None),
    "enable_gemm_fast_gelu": ("gemm_fast_gelu", None),
}
# Switch: the rules that it turns off.
_DISABLING = {
    "disable_attention": "attention",
    "use_multi_head_attention": "pack-projections",
    "disable_rotary_embeddings": "rotary",
    "disable_layer_norm": "layer-norm",
    "disable_skip_layer_norm": "skip-layer-norm",
    "disable_bias_skip_layer_norm": "skip-layer-norm-bias",
    "disable_embed_layer_norm": "embed-layer-norm",
    "disable_gelu": "gelu",
    "disable_bias_gelu": "bias-gelu",
    "disable_group_norm": "group-norm",
    "disable_skip_group_norm": "skip-group-norm",
    "disable_nhwc_conv": "nhwc-conv",
    "disable_packed_qkv": "packed-qkv",
    "disable_packed_kv": "packed-kv",
    "disable_bias_add": "bias-add",
    "disable_bias_splitgelu": "bias-split-gelu",
}
# Flag: why it does nothing.
_IDLE = {
    "opt_level": "the runtime applies its own optimizations when it loads the model",
    "convert_attribute": "large tensors in attributes are always stored like the other weights",
    "disable_symbolic_shape_infer": "every rewrite needs symbolic shape inference",
    "disable_shape_inference": "every rewrite needs symbolic shape inference",
    "no_attention_mask": "dropping the mask would change results, so it is kept",
    "use_group_norm_channels_first": "GroupNorm's CUDA kernel supports only channels-last (NHWC) data",
}
_OTHER_SWITCHES = (
    "only_onnxruntime",
    "use_external_data_format",
    "use_gpu",
    "use_mask_index",
    "use_raw_attention_mask",
)

_TYPES: dict[str, Any] = {
    **dict.fromkeys((*_DISABLING, *_IDLE, *_OTHER_SWITCHES)),
    **{name: kind for name, (_, kind) in _RENAMED.items()},
    "opt_level": click.Choice(["0", "1", "2", "3", "99"]),
    "provider": str,
}
_PREFIX = "their_"


def options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags, hidden from `--help`."""
    for name, kind in _TYPES.items():
        command = click.option(f"--{name}", _PREFIX + name, type=kind, is_flag=kind is None, hidden=True)(command)
    return command


class PrefixCommand(click.Command):
    """Takes their flags by any unique prefix, as argparse does."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        exact = {name for parameter in self.params for name in parameter.opts}
        theirs = [f"--{name}" for name in (*_TYPES, "float16", "verbose")]

        def completed(word: str) -> str:
            start, equals, value = word.partition("=")
            matches = [name for name in theirs if name.startswith(start)]
            return matches[0] + equals + value if start not in exact and len(matches) == 1 else word

        end = args.index("--") if "--" in args else len(args)
        return super().parse_args(ctx, [*map(completed, args[:end]), *args[end:]])


def translate(flags: dict[str, Any]) -> list[str]:
    """Turns their entries of `flags` into ours. Returns a notice for each that does not mean here what it did there."""
    values = {name: flags.pop(_PREFIX + name) for name in _TYPES}
    given = {name: value for name, value in values.items() if value}
    if flags["source"] and given.keys() & {"input", "output"}:
        raise click.UsageError("Give either INPUT and OUTPUT, or --input and --output.")
    flags |= {ours: given[name] for name, (ours, _) in _RENAMED.items() if name in given}
    flags["make_parents"] = "output" in given
    flags["disable"] += tuple(rules for name, rules in _DISABLING.items() if name in given)
    notices = [f"--{name} does nothing here: {reason}; leave it out" for name, reason in _IDLE.items() if name in given]
    if "use_external_data_format" in given:
        flags["external_data"] = ".data"  # scripts go on to copy the data file by this name
    if "only_onnxruntime" in given:
        flags["disable"] += tuple(_DISABLING.values())
        notices.append(
            "--only_onnxruntime turns the fusions off; "
            "the graph is still simplified, by optimize-model and not by the runtime; leave it out to fuse"
        )
    if "use_mask_index" in given and not given.keys() & {"use_raw_attention_mask", "no_attention_mask"}:
        flags["assume_right_padding"] = True
    if "use_gpu" in given:
        provider = given.get("provider", "cuda")
        # These providers do not run the operators that are written for CUDA.
        is_foreign = provider in ("dml", "migraphx", "tensorrt")
        flags["target"] = "onnx" if is_foreign else "cuda"
        if is_foreign:
            notices.append(
                f"--provider {provider} means --target onnx here: standard operators only; pass that instead"
            )
        elif "convert_to_packing_mode" in given:  # CUDA's packed kernels, which they write too, take nothing else
            flags["assume_right_padding"] = True
    elif "provider" in given:
        notices.append("--provider does nothing without --use_gpu; pass --target instead")
    return notices
