"""Measure the optimizer itself: its time and peak memory beside onnxscript's, and how its time grows with the graph.

The models come from export_models.py. Each figure is the median of runs that take turns, each in a new process.
"""

import no_telemetry  # noqa: F401

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from contenders import RUN_ONNXSCRIPT
from export_models import DEFAULT_FOLDER

OURS = [sys.executable, "-m", "optimize_model", "--no-verify", "-q"]
BLOCK = """
    n# = LayerNormalization(x#, gain#)
    q# = MatMul(n#, wq#)  qh# = Reshape(q#, heads)  qt# = Transpose<perm=[0,2,1,3]>(qh#)
    k# = MatMul(n#, wk#)  kh# = Reshape(k#, heads)  kt# = Transpose<perm=[0,2,3,1]>(kh#)
    v# = MatMul(n#, wv#)  vh# = Reshape(v#, heads)  vt# = Transpose<perm=[0,2,1,3]>(vh#)
    d# = MatMul(qt#, kt#)  s# = Add(d#, bias)  p# = Softmax<axis=-1>(s#)  o# = MatMul(p#, vt#)
    t# = Transpose<perm=[0,2,1,3]>(o#)  z# = Shape(n#)  m# = Reshape(t#, z#)  x@ = Add(x#, m#)
"""


def write_stack(blocks: int, path: Path) -> None:
    body = "".join(BLOCK.replace("#", str(index)).replace("@", str(index + 1)) for index in range(blocks))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18]>
        stack (float[B,S,16] x0, float[B,1,1,S] bias) => (float[B,S,16] x{blocks}) <int64[4] heads = {{0, 0, 2, 8}}>
        {{ {body} }}"""
    )
    rng = np.random.default_rng(0)
    for index in range(blocks):
        for name, shape in {"gain": (16,), "wq": (16, 16), "wk": (16, 16), "wv": (16, 16)}.items():
            weight = rng.standard_normal(shape, np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{name}{index}"))
    onnx.save(model, path)


def cost(command: list[str | Path]) -> tuple[float, float]:
    """Seconds, and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: this failed: {' '.join(map(str, command))}")
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def compare(title: str, commands: dict[str, list[str | Path]], rounds: int) -> None:
    costs = np.median([[cost(command) for command in commands.values()] for _ in range(rounds)], axis=0)
    figures = "; ".join(f"{name} {seconds:.1f} s, {peak:.0f} MB" for name, (seconds, peak) in zip(commands, costs))
    print(f"{title}: {figures}; time ratio {costs[1, 0] / costs[0, 0]:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "out.onnx")
        stacks = {f"{blocks} blocks": Path(scratch, f"{blocks}.onnx") for blocks in (100, 1000)}
        for path in stacks.values():
            write_stack(int(path.stem), path)
        compare("Stack", {name: [*OURS, path, output] for name, path in stacks.items()}, args.rounds)
        for name in ("bert-base", "smollm2"):
            files = [args.folder / name / "model.onnx", output]
            tools = {"optimize-model": OURS, "onnxscript": [sys.executable, "-c", RUN_ONNXSCRIPT]}
            compare(name, {tool: [*command, *files] for tool, command in tools.items()}, args.rounds)


if __name__ == "__main__":
    main()
