"""Runs each optimizer on a model, in a process of its own, as its users would, and times the results in turns."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from workloads import Feeds, Model, Workload

OURS, ORT_TOOL, ONNXSCRIPT = "optimize-model", "ONNX Runtime's optimizer", "onnxscript"
OPENVINO, ONNXSIM, TUNED = "OpenVINO", "onnxsim", "with --tune"
THREADS = 2
TURN_SECONDS = 0.15  # a fast model runs several times in a turn
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
ORIGINAL = "original"

Run = Callable[[], object]

# Left on, these make ONNX Runtime's optimizer write operators that the CPU provider cannot load.
CUDA_ONLY_FUSIONS = ["group_norm", "skip_group_norm", "nhwc_conv", "bias_add", "bias_splitgelu", "packed_qkv"]

RUN_ONNXSCRIPT = """
import sys
import onnx_ir
from onnxscript.rewriter.ort_fusions import optimize_for_ort
model, _ = optimize_for_ort(onnx_ir.load(sys.argv[1]))
onnx_ir.save(model, sys.argv[2])
"""


class Disqualified(Exception):
    """An optimizer has no usable output. The arguments are a word or two for the table, then the cause."""


def open_session(path: Path, target: str = "cpu") -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 4
    # Threads spin within a run, as they do for users, but not after it: they would take the next session's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(path, options, providers=[PROVIDERS[target]], enable_fallback=False)
    if session.get_providers()[0] != PROVIDERS[target]:
        sys.exit("error: --target cuda needs a GPU, and ONNX Runtime could not start its CUDA provider")
    return session


def seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def time_interleaved(runs: dict[str, Run], rounds: int) -> dict[str, np.ndarray]:
    warm_up = {name: seconds(run) for name, run in runs.items()}
    calls = max(1, round(TURN_SECONDS / warm_up[ORIGINAL]))
    times = {name: np.empty(rounds) for name in runs}
    shuffle = np.random.default_rng(0).permutation
    for index in range(rounds):
        for name in shuffle(list(runs)):  # so that none always follows the same rival
            times[name][index] = np.median([seconds(runs[name]) for _ in range(calls)])
    return times


def run_tool(command: list[str | Path]) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Disqualified("fails", (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1])


def make_ours(workload: Workload, folder: Path, target: str, scratch: Path) -> Path:
    output = scratch / "model.onnx"
    flags = [*workload.flags, *(["--target", "cuda", "--float16"] if target == "cuda" else [])]
    flags += [] if workload.model.is_chaotic else ["--no-verify"]  # the command can compare that one stage by stage
    run_tool([sys.executable, "-m", "optimize_model", *flags, folder / workload.model.file, output])
    return output


def make_tuned(workload: Workload, folder: Path, target: str, scratch: Path, threads: int) -> Path:
    """Tuned on the very inputs that are timed."""
    original, samples, own = folder / workload.model.file, scratch / "inputs.npz", scratch / "tuned"
    own.mkdir()
    names = {value.name for value in onnx.load(original, load_external_data=False).graph.input}
    np.savez(samples, **{name: array for name, array in workload.feeds(original).items() if name in names})
    flags = (*workload.flags, "--tune", f"--threads={threads}", f"--sample-inputs={samples}")
    return make_ours(replace(workload, flags=flags), folder, target, own)


def compile_with_openvino(path: Path) -> Callable[[Feeds], list[np.ndarray]]:
    """Left to itself, OpenVINO would compute in bfloat16 where the CPU can."""
    sys.modules.setdefault("openvino_telemetry", None)  # or the import sends a usage event to Intel
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "INFERENCE_NUM_THREADS": THREADS}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    names = {name for port in request.model_inputs for name in port.names}
    return lambda feeds: [
        *request.infer({name: feeds[name] for name in names & feeds.keys()}, share_outputs=True).values()
    ]


def make_with_ort_tool(model: Model, folder: Path, target: str) -> Path:
    output = cache_path(model, folder, f"onnxruntime-{ort.__version__}-{target}")
    flags = ["--use_gpu", "--float16"] if target == "cuda" else [f"--disable_{name}" for name in CUDA_ONLY_FUSIONS]
    flags += [f"--model_type={model.ort_type}", f"--num_heads={model.heads}", f"--hidden_size={model.hidden}"]
    flags += [f"--input={folder / model.file}", f"--output={output}"]
    return cached(output, [sys.executable, "-m", "onnxruntime.transformers.optimizer", *flags], needs="torch")


def make_with_onnxscript(model: Model, folder: Path) -> Path:
    require("onnxscript")
    output = cache_path(model, folder, f"onnxscript-{version('onnxscript')}")
    return cached(output, [sys.executable, "-c", RUN_ONNXSCRIPT, folder / model.file, output], needs="onnxscript")


def make_with_onnxsim(model: Model, folder: Path) -> Path:
    require("onnxsim")
    output = cache_path(model, folder, f"onnxsim-{version('onnxsim')}")
    return cached(output, [sys.executable, "-m", "onnxsim", folder / model.file, output], needs="onnxsim")


def require(package: str) -> None:
    # Otherwise a missing package would be recorded as the peer's failure.
    if not find_spec(package):
        sys.exit(f"error: the peers need {package}: install it, or choose others with --peers")


def cache_path(model: Model, folder: Path, tool: str) -> Path:
    exported_at = int((folder / model.file).stat().st_mtime)
    return folder / "peers" / tool / f"{model.file.removesuffix('.onnx')}-{exported_at}" / "model.onnx"


def cached(output: Path, command: list[str | Path], needs: str) -> Path:
    """The peers are slow, so their outputs and their failures are kept."""
    verdict = output.with_name("verdict.txt")  # written last, and empty when all went well
    if not verdict.exists():
        require(needs)
        shutil.rmtree(output.parent, ignore_errors=True)
        output.parent.mkdir(parents=True)
        try:
            run_tool(command)
            verdict.write_text("")
        except Disqualified as failure:
            verdict.write_text(failure.args[1])
    if cause := verdict.read_text():
        raise Disqualified("fails", cause)
    return output
