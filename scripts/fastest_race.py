"""Race `optimize-model --fastest` against OpenVINO with NNCF and CTranslate2, both in int8.

All run in one process, in interleaved rounds, on 2 threads. Each loss is against the original, on data that neither our
search nor the rival's calibration saw. A whole job is timed for each token that it writes, so that a shorter reply
gains nothing. The models come from export_models.py, and the data from accuracy_data.py. It needs
requirements-race.txt. The rivals' models are kept in FOLDER/peers.
"""

import no_telemetry  # noqa: F401

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
from benchmark_report import Outcome, Row, draw_chart, markdown_table
from contenders import ORIGINAL, OURS, THREADS, time_interleaved
from export_models import DEFAULT_FOLDER
from race_jobs import ENTRIES, Entry, Job, Model, Translation

_TIMED_INPUTS = 3


def rival_of(job: Job, folder: Path) -> Path:
    place = folder / "peers" / job.rival.split()[0] / job.folder.name
    if not place.exists():
        (draft := place.with_suffix(".draft")).mkdir(parents=True, exist_ok=True)
        job.make_rival(draft)
        draft.rename(place)
    return place


def turn(job: Job, model: Model) -> tuple[Callable[[], object], int]:
    """What is timed, and how many tokens it writes."""
    if not isinstance(job, Translation):
        return partial(model, job.timed()), 1
    sources = job.sources()[:_TIMED_INPUTS]
    return lambda: [*map(model, sources)], sum(len(model(source)) + 1 for source in sources)


def race(entry: Entry, folder: Path, rounds: int, output: Path) -> Row:
    job = entry.job(folder / entry.model, folder / "data")
    flags, started = [flag.replace("DATA", str(job.data)) for flag in entry.flags], time.perf_counter()
    command = [sys.executable, "-m", "optimize_model", "--fastest", f"--threads={THREADS}", *flags, job.folder, output]
    subprocess.run(command, stdout=sys.stderr, check=True)
    print(f"{entry.name}: the search took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    models = {ORIGINAL: job.open(job.folder), OURS: job.open(output)}
    if job.rival:
        models[job.rival] = job.open_rival(rival_of(job, folder))
    answers = {name: job.answers(model) for name, model in models.items()}
    turns = {name: turn(job, model) for name, model in models.items()}
    times = time_interleaved({name: run for name, (run, _) in turns.items()}, rounds)
    outcomes = {}
    for name in [*models][1:]:
        ratios = times[ORIGINAL] / times[name] * turns[name][1] / turns[ORIGINAL][1]
        low, speedup, high = np.percentile(ratios, [25, 50, 75]).tolist()
        outcomes[name] = Outcome(speedup, (low, high), loss=job.score(answers[ORIGINAL], answers[name]))
    shown = (re.sub("=DATA.*", "", flag) for flag in entry.flags if not flag.startswith(("--batch", "--length")))
    return Row(" ".join([entry.name, *shown]), 1000 * float(np.median(times[ORIGINAL])), outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    parser.add_argument("--only", default="", metavar="REGEX", help="rows to run, by their text in any case")
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure there")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw a bar chart")
    args, rows = parser.parse_args(), []
    for entry in (entry for entry in ENTRIES if re.search(args.only, entry.name, re.IGNORECASE)):
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(race(entry, args.folder, args.rounds, Path(scratch)))
        print(markdown_table(rows[-1:]).splitlines()[-1], file=sys.stderr)
    print(markdown_table(rows))
    if args.json:
        args.json.write_text(json.dumps([*map(asdict, rows)], indent=1) + "\n")
    if args.chart:
        draw_chart(rows, args.chart)


if __name__ == "__main__":
    main()
