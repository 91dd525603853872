"""Count what one run costs on the CUDA provider, for us and for ONNX Runtime's optimizer. No time is measured.

Needs the models of export_models.py, and DRY_RUN: a folder with cuda_dry_run.py, which runs the real provider over
stand-in CUDA libraries. Calls into cuBLAS and cuDNN are not launches that it can see.

    python scripts/cuda_counts.py DRY_RUN --gpu-python gpu-env/bin/python --their-python export-env/bin/python
"""

import no_telemetry  # noqa: F401

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from export_models import DEFAULT_FOLDER

# Title: the file, the flags that ONNX Runtime's tool needs for it, and the shape of the run.
PROMPT, STEP = "--queries 128 --past 0", "--queries 1 --past 127"
MODELS = {
    "BERT-base": ("bert-base/model.onnx", "bert 12 768", PROMPT),
    "SmolLM2, prefill": ("smollm2/model.onnx", "gpt2 9 576", PROMPT),
    "SmolLM2, decode": ("smollm2/model.onnx", "gpt2 9 576", STEP),
    "BART-base encoder": ("bart-base/encoder_model.onnx", "bart 12 768", PROMPT),
    "BART-base, decode": ("bart-base/decoder_with_past_model.onnx", "bart 12 768", STEP + " --encoder 128"),
    "Whisper-tiny encoder": ("whisper-tiny/encoder_model.onnx", "bart 6 384", PROMPT),
    "Whisper-tiny, decode": ("whisper-tiny/decoder_with_past_model.onnx", "bart 6 384", STEP + " --encoder 1500"),
    "VAE decoder": ("vae/model.onnx", "vae 0 0", PROMPT),
}


def commands(source: Path, settings: str, their_python: str) -> dict[str, list[str]]:
    """Each takes the output's path as one more word."""
    kind, heads, hidden = settings.split()
    ours = [sys.executable, "-m", "optimize_model", "-q", "--target", "cuda", "--float16"]
    theirs = [their_python, "-m", "onnxruntime.transformers.optimizer", "--use_gpu", "--float16", "--opt_level", "0"]
    hints = ["--model_type", kind, "--num_heads", heads, "--hidden_size", hidden]
    return {
        "ours": [*ours, str(source)],
        "right-padded": [*ours, "--assume-right-padding", str(source)],
        "theirs": [*theirs, *hints, "--input", str(source), "--output"],
    }


def counts(model: Path, shape: str, args: argparse.Namespace) -> str:
    command = [args.gpu_python, args.dry_run / "cuda_dry_run.py", model, "--json", "-v", "--batch", "1"]
    command += ["--encoder", "128", *shape.split(), "--sm", args.sm]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"DRY_RUN_TRACE": "1"})
    result = json.loads(done.stdout)
    if not result["ok"]:
        return "fails"
    run = done.stderr.rpartition('@["at"')[2]  # without the launches of loading
    kernels = ", ".join(f"{count} {name.partition(':')[2]}" for name, count in result["kernels"].items())
    return f"{run.count('launch ')}; {kernels or 'none'}; {result['memcpy']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dry_run", type=Path)
    parser.add_argument("--gpu-python", required=True, help="one that has onnxruntime-gpu")
    parser.add_argument("--their-python", required=True, help="one that has ONNX Runtime's optimizer, and so torch")
    parser.add_argument("--models", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--sm", default="80")
    args = parser.parse_args()
    print(
        "| Launches; attention kernels; host copies | optimize-model | with `--assume-right-padding` | ONNX Runtime's |"
    )
    print("|---|---|---|---|")
    for title, (name, settings, shape) in MODELS.items():
        cells, source = [], args.models / name
        for tool, command in commands(source, settings, args.their_python).items():
            output = source.with_suffix(f".cuda-{tool}")
            if not output.exists():
                subprocess.run([*command, output], capture_output=True)
            cells.append(counts(output, shape, args) if output.exists() else "not written")
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
