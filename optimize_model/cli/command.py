"""The flags, and how they become the arguments of `optimize`."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from ..config import FusionOptions
from ..version import __version__
from . import drop_in
from .help import Command
from .paths import path

_EPILOG = """\b
Exit status: 0 written; 1 unreadable input or failed write; 2 wrong usage;
3 results differ, or --max-loss missed; 4 --require-fused unmet.

`optimize-model compare ORIGINAL OTHER` prints the accuracy, size and speed of any two models.

The flags of onnxruntime.transformers.optimizer (--input, --output, --model_type, ...) work too."""


def _switch(*names: str, help: str) -> Any:
    return click.option(*names, is_flag=True, help=help)


def _list_passes(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from ..passes.table import optional_names

        lines = optional_names()
        width = max(map(len, lines))
        click.echo("\n".join(f"{name:{width}}  {line}" for name, line in lines.items()))
        context.exit()


@click.command(cls=Command, epilog=_EPILOG, context_settings={"max_content_width": 110}, no_args_is_help=True)
@click.argument("source", metavar="INPUT", type=path, required=False)
@click.argument("output", metavar="OUTPUT", type=path, required=False)
@click.option(
    "--target",
    type=click.Choice(["cpu", "cuda", "onnx", "web"], case_sensitive=False),
    default="cpu",
    help="The execution provider; cpu by default. onnx writes standard operators only; web is for onnxruntime-web.",
)
@click.option(
    "--runtime",
    metavar="VERSION",
    help="The oldest ONNX Runtime to write for, from 1.19; the installed one by default.",
)
@click.option("--opset", metavar="N", type=int, help="The highest opset that the output may use.")
@click.option(
    "--type",
    "model_type",
    metavar="TYPE",
    default="auto",
    help="auto (the default), bert, bart, gpt, vae, speech, or a name such as llama, t5 or vit.",
)
@click.option("--num-heads", metavar="N", type=click.IntRange(0), help="Optional: it is read from the graph.")
@click.option("--hidden-size", metavar="N", type=click.IntRange(0), help="Optional: it is read from the graph.")
@click.option(
    "--disable",
    metavar="NAME",
    multiple=True,
    help="Turn off a fusion, such as embed-layer-norm, attention, skip-layer-norm or bias-gelu. Takes commas.",
)
@click.option("--enable", metavar="NAME", multiple=True, help="Turn on a form that is off by default. Takes commas.")
@click.option(
    "--config", metavar="FILE.json", type=path, help="Write the same bytes as the run of this report, with no search."
)
@click.option(
    "--list-passes",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_list_passes,
    help="List the fusions and rules, and exit.",
)
@_switch("--gemm-fast-gelu", help="Write GemmFastGelu, which has no CPU or CUDA kernel.")
@_switch("--fastest", help="Search every form on this machine, and write the fastest within --max-loss.")
@click.option("--time-limit", metavar="SECONDS", type=float, help="Stop the search then, and write the best so far.")
@click.option("--plot", metavar="FILE.svg", type=path, help="Draw speed against loss for what --fastest tried.")
@click.option("--quantize", type=click.Choice(["int8", "int4"]), help="Quantize the weights. int4 is for decoders.")
@click.option("--keep-float", metavar="PATTERN", multiple=True, help="Do not quantize layers with this in their name.")
@click.option(
    "--data",
    metavar="PATH",
    type=path,
    help="Real inputs (text, images, audio or .npz) for calibration, accuracy, verification and timing.",
)
@click.option("--data-field", metavar="NAME", help="The field of --data to read, or two with a comma for pairs.")
@click.option("--data-label", metavar="NAME", help="The field of --data with the right answers.")
@click.option(
    "--max-loss",
    metavar="LOSS",
    type=float,
    help="The most loss (KL, 1 - cosine, labels changed, PSNR) to allow. With no lossy flag it means --fastest.",
)
@_switch("--float16", help="Compute in half precision, for GPUs.")
@_switch("--float16-io", help="The same, with float16 inputs and outputs.")
@_switch("--qordered", help="Convert a QDQ int8 model to CUDA's QOrdered operators.")
@_switch("--gelu-approximation", help="Use GELU's tanh approximation.")
@_switch("--genai", help="Write a folder for onnxruntime-genai, with one KV cache buffer for past and present.")
@click.option(
    "--context-length", metavar="N", type=int, help="With --genai: the most tokens; config.json's by default."
)
@click.option("--kv-cache", type=click.Choice(["int8"]), help="With --genai: quantize the KV cache, for long texts.")
@_switch("--speculate", help="With --genai: guess tokens from the text so far, and check several in one step.")
@click.option("--draft", metavar="MODEL", type=path, help="With --genai: let this smaller export guess the tokens.")
@_switch("--last-token-logits", help="Compute a decoder's logits for the last position only. Pad on the left.")
@_switch("--remove-padding", help="Skip padding tokens, whose outputs become zeros.")
@_switch("--assume-right-padding", help="Promise that every attention mask is ones followed by zeros.")
@_switch("--input-int32", help="Take int32 inputs in place of int64.")
@_switch("--dynamic-axes", help="Make the batch and sequence axes dynamic, with the same names in all inputs.")
@click.option("--no-verify", "verify", flag_value=False, default=True, help="Do not compare the result with INPUT.")
@click.option("--sample-inputs", metavar="FILE.npz", type=path, help="Also compare on your own inputs.")
@_switch("--strict", help="Fail if a rewrite changes the results or crashes, in place of skipping it.")
@_switch("--require-fused", help="Fail unless all attention, experts and recurrences are fused.")
@_switch("--benchmark", help="Time the model before and after, and show where the time goes.")
@_switch("--tune", help="Time competing forms on this machine, and keep the faster ones.")
@click.option("--threads", metavar="N", type=click.IntRange(1), help="Threads to time on; all cores by default.")
@click.option("--batch", metavar="N", type=click.IntRange(1), help="Batch size to time; 1 by default.")
@click.option("--length", metavar="N", type=click.IntRange(1), help="Tokens, KV cache length or audio samples to time.")
@_switch("--dry-run", help="Do everything but write the model. OUTPUT may be left out.")
@click.option(
    "--loader",
    type=click.Choice(["sentence-transformers", "optimum", "transformers", "transformers.js", "genai"]),
    help="Lay the folder out for this library, with only the files that it loads.",
)
@_switch("--external-data", help="Put the weights in a side file, as is done above 2 GB.")
@click.option("--report", metavar="FILE.json", type=path, help="Write the report as JSON too.")
@click.option(
    "-j",
    "--jobs",
    metavar="N",
    type=click.IntRange(1),
    default=1,
    help="Exports of a folder to do at once, unless timed.",
)
@_switch("-q", "--quiet", help="Print only errors and warnings.")
@_switch("-v", "--verbose", help="Also print each graph of a folder, every note and operator, and the rules.")
@click.version_option(__version__, message="optimize-model %(version)s")
@click.help_option("-h", "--help")
@drop_in.options
def main(**flags: Any) -> None:
    """Rewrite the ONNX model INPUT into a faster one for ONNX Runtime, check that it gives the same results, and
    write it to OUTPUT. If INPUT is a folder, every model below it is optimized and the other files are copied.
    INPUT may also be hf://ID[@REVISION], a model on Hugging Face, or the folder of a PyTorch checkpoint.
    """  # fmt: skip
    notices = drop_in.translate(flags)
    if flags["source"] is None or (flags["output"] is None and not flags["dry_run"]):
        raise click.UsageError(f"Missing argument {'INPUT' if flags['source'] is None else 'OUTPUT'}.")
    for kind in ("disable", "enable"):
        flags[kind] = sorted({name.strip() for names in flags[kind] for name in names.split(",")} - {""})
    options = FusionOptions(**{field.name: flags.pop(field.name) for field in dataclasses.fields(FusionOptions)})

    from .run import run_command

    raise SystemExit(run_command(notices=notices, options=options, **flags))
