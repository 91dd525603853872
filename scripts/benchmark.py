"""Time full-size models before and after optimize-model, beside OpenVINO, ONNX Runtime's optimizer and others.

All run in one process, in interleaved rounds, on 2 threads, with the runtime's own optimizations on. A figure is
the median over the rounds of the original's time divided by the output's. An output that is wrong is not timed.

The models come from export_models.py. The peers and --chart need requirements-race.txt and onnxscript.
The peers' outputs are kept in FOLDER/peers; ours are made afresh on every run. Exits 1 if one of ours is unusable.

--generation races --genai against GenAI's model builder and llama.cpp instead; add --help for that race's flags.
"""

import no_telemetry  # noqa: F401

import argparse
import json
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import generation_race
import numpy as np
import onnxruntime as ort
from benchmark_report import Outcome, Row, draw_chart, markdown_table
from contenders import (
    ONNXSCRIPT,
    ONNXSIM,
    OPENVINO,
    ORIGINAL,
    ORT_TOOL,
    OURS,
    PROVIDERS,
    THREADS,
    TUNED,
    Disqualified,
    Run,
    compile_with_openvino,
    make_ours,
    make_tuned,
    make_with_onnxscript,
    make_with_onnxsim,
    make_with_ort_tool,
    open_session,
    require,
    time_interleaved,
)
from export_models import DEFAULT_FOLDER, RECIPES
from workloads import WORKLOADS, Feeds, Workload, accepted

PUBLISHED = "published int8 file"

# The largest difference, relative to the output's largest magnitude. The one for int8 only tells a broken model
# from a quantized one; --json has the figure measured.
EXACT_TOLERANCE, FLOAT16_TOLERANCE, INT8_TOLERANCE = 2e-4, 0.03, 0.5


PEERS = {
    "openvino": OPENVINO,
    "onnxruntime": ORT_TOOL,
    "onnxscript": ONNXSCRIPT,
    "onnxsim": ONNXSIM,
    "published": PUBLISHED,
}


def load_and_run(path: Path, target: str, feeds: Feeds, in_openvino: bool = False) -> tuple[Run, list[np.ndarray]]:
    fault = "does not load"
    try:
        if in_openvino:
            run = partial(compile_with_openvino(path), feeds)
        else:
            session = open_session(path, target)
            run = partial(session.run, None, accepted(session, feeds))
        fault = "does not run"
        return run, run()
    except Exception as error:  # the runtimes' errors share no narrower base
        raise Disqualified(fault, str(error).strip()) from error


def promised(workload: Workload, feeds: Feeds, outputs: list[np.ndarray]) -> list[np.ndarray]:
    """The part of the outputs that the workload's flags leave as it was."""
    first, *rest = outputs
    if "--remove-padding" in workload.flags:
        first = first[feeds["attention_mask"] == 1]
    if "--last-token-logits" in workload.flags:
        first = first[:, -1:]
    return [first, *rest]


def largest_difference(expected: list[np.ndarray], actual: list[np.ndarray], tolerance: float) -> float:
    if [array.shape for array in expected] != [array.shape for array in actual]:
        raise Disqualified("wrong", "the outputs have other shapes")
    differences = [np.abs(a - b).max() / np.abs(a).max() for a, b in zip(expected, actual) if a.any()]
    if not (difference := float(np.max(differences))) <= tolerance:
        raise Disqualified("wrong", f"differs by {difference:.1e} of the output's largest magnitude")
    return difference


def peers(workload: Workload, folder: Path, target: str) -> dict[str, Callable[[], Path]]:
    makers: dict[str, Callable[[], Path]] = {ORT_TOOL: partial(make_with_ort_tool, workload.model, folder, target)}
    if target == "cpu":
        makers = {OPENVINO: lambda: folder / workload.model.file} | makers
        makers[ONNXSCRIPT] = partial(make_with_onnxscript, workload.model, folder)
        makers[ONNXSIM] = partial(make_with_onnxsim, workload.model, folder)
    if workload.published:
        makers[PUBLISHED] = lambda: folder / workload.published
    return makers


def contenders(workload: Workload, args: argparse.Namespace, scratch: Path) -> dict[str, Callable[[], Path]]:
    makers: dict[str, Callable[[], Path]] = {OURS: partial(make_ours, workload, args.folder, args.target, scratch)}
    if args.tune:
        makers[TUNED] = partial(make_tuned, workload, args.folder, args.target, scratch, THREADS)
    chosen = {PEERS[key] for key in args.peers}
    return makers | {name: make for name, make in peers(workload, args.folder, args.target).items() if name in chosen}


def measure(workload: Workload, makers: dict[str, Callable[[], Path]], args: argparse.Namespace) -> Row:
    original = args.folder / workload.model.file
    feeds = workload.feeds(original)
    runs, outcomes = {}, {}
    try:
        runs[ORIGINAL], outputs = load_and_run(original, args.target, feeds)
    except Disqualified as failure:
        sys.exit(f"error: {original} {failure.args[0]} on {args.target}: {failure.args[1]}")
    expected = promised(workload, feeds, outputs)
    for name, make in makers.items():
        tolerance = FLOAT16_TOLERANCE if args.target == "cuda" else EXACT_TOLERANCE
        if workload.quantized and name in (OURS, TUNED, PUBLISHED):
            tolerance = INT8_TOLERANCE
        elif workload.model.is_chaotic:
            tolerance = sys.float_info.max  # only its length and its finiteness can be compared
        try:
            run, outputs = load_and_run(make(), args.target, feeds, name == OPENVINO)
            difference = largest_difference(expected, promised(workload, feeds, outputs), tolerance)
            runs[name], outcomes[name] = run, Outcome(difference=difference)
        except Disqualified as failure:
            outcomes[name] = Outcome(fault=failure.args[0], cause=failure.args[1])
    times = time_interleaved(runs, args.rounds)
    for name, outcome in outcomes.items():
        if name in times:
            low, outcome.speedup, high = np.percentile(times[ORIGINAL] / times[name], [25, 50, 75]).tolist()
            outcome.quartiles, outcome.milliseconds = (low, high), 1000 * float(np.median(times[name]))
    return Row(workload.label, 1000 * float(np.median(times[ORIGINAL])), outcomes)


def show_progress(row: Row) -> None:
    print(f"{row.workload}: {row.original_milliseconds:.1f} ms", file=sys.stderr)
    for name, outcome in row.outcomes.items():
        result = f"{outcome.fault}: {outcome.cause[-200:]}"
        if outcome.quartiles:
            low, high = outcome.quartiles
            result = f"{outcome.speedup:.2f}x (quartiles {low:.2f}-{high:.2f}), differs by {outcome.difference:.1e}"
        print(f"  {name}: {result}", file=sys.stderr)


def check_models(workloads: list[Workload], folder: Path) -> None:
    missing = {Path(w.model.file).parent.name for w in workloads if not (folder / w.model.file).exists()}
    commands = [
        f"  pip install -r scripts/requirements-{environment}.txt && "
        f"python scripts/export_models.py {environment} {folder} --only '^({'|'.join(names)})$'"
        for environment, recipes in RECIPES.items()
        if (names := sorted(missing & recipes.keys()))
    ]
    if commands:
        sys.exit("\n".join([f"error: {folder} lacks models; run each line in an environment of its own:", *commands]))


def parse_arguments() -> tuple[argparse.Namespace, list[Workload]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    parser.add_argument("--only", default="", metavar="REGEX", help="rows to run, by their text in any case")
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all")
    parser.add_argument("--no-peers", dest="peers", action="store_const", const=[], help="only the original and ours")
    parser.add_argument("--tune", action="store_true", help="add a column for optimize-model --tune")
    parser.add_argument("--target", choices=PROVIDERS, default="cpu", help="cuda compares float16 outputs on a GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure there")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw a bar chart")
    args = parser.parse_args()
    try:
        chosen = [w for w in WORKLOADS if re.search(args.only, w.label, re.IGNORECASE)]
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    if not (chosen := [w for w in chosen if args.target == "cpu" or not w.quantized]):
        parser.error(f"no row matches {args.only!r}; the rows are: {'; '.join(w.label for w in WORKLOADS)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    for path in filter(None, (args.json, args.chart)):
        if not path.parent.is_dir():
            parser.error(f"{path.parent} is not a folder")
    return args, chosen


def main() -> int:
    if "--generation" in sys.argv:
        return generation_race.main([argument for argument in sys.argv[1:] if argument != "--generation"])
    args, workloads = parse_arguments()
    if PROVIDERS[args.target] not in ort.get_available_providers():
        sys.exit("error: --target cuda needs onnxruntime-gpu and a GPU; this ONNX Runtime has no CUDA provider")
    check_models(workloads, args.folder)
    if "openvino" in args.peers and args.target == "cpu":
        require("openvino")
    ort.set_default_logger_severity(3)
    rows = []
    for workload in workloads:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(workload, contenders(workload, args, Path(scratch)), args))
        show_progress(rows[-1])
    print(markdown_table(rows))
    if args.json:
        setup = {"onnxruntime": ort.__version__, "machine": platform.machine(), "target": args.target}
        results = setup | {"threads": THREADS, "rounds": args.rounds, "rows": [asdict(row) for row in rows]}
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    if args.chart:
        draw_chart(rows, args.chart)
    return int(any(outcome.fault for row in rows for name, outcome in row.outcomes.items() if name in (OURS, TUNED)))


if __name__ == "__main__":
    sys.exit(main())
