"""Check the operator records, and whole outputs, against the real wheels of ONNX Runtime.

    python scripts/check_runtimes.py forms                       # every record, on 1.19 to 1.31
    python scripts/check_runtimes.py models --versions 1.19 tests/exports/*.onnx

`forms` runs the smallest node of each operator and form, and compares it with the installed runtime, which must be the
newest. `models` optimizes each model with --runtime, verifies it on that wheel, and checks that the default output
is right there or refused. Each wheel is installed once, without its dependencies, into a folder of its own.
"""

import no_telemetry  # noqa: F401

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from runtime_probes import Probe, probes

from optimize_model import OptionError, optimize
from optimize_model.graph.driver import rewrite
from optimize_model.graph.program import Program
from optimize_model.measure.sameness import Comparison, Reference, check
from optimize_model.models.roles import read_signature
from optimize_model.storage import load_model
from optimize_model.targets import CPU
from optimize_model.targets.oldest import operator_requirements, settle_oldest
from optimize_model.targets.operators import OPERATORS
from optimize_model.targets.releases import NEWEST, OLDEST, Version

RUN = """
import pickle, sys, onnxruntime
onnxruntime.set_default_logger_severity(4)
def run(model, feeds):
    try:
        return onnxruntime.InferenceSession(model).run(None, feeds)
    except Exception:
        return None
pickle.dump([run(*case) for case in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
"""


def environment(version: str, wheels: Path) -> dict[str, str]:
    if not (folder := wheels / version).exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", folder, f"onnxruntime=={version}.*"]
        subprocess.run([sys.executable, "-m", *install], check=True)
    return os.environ | {"PYTHONPATH": str(folder)}


def run_all(cases: list[Probe], env: dict[str, str] | None = None) -> list:
    given = pickle.dumps([(case.model.SerializeToString(), case.feeds) for case in cases])
    return pickle.loads(
        subprocess.run([sys.executable, "-c", RUN], input=given, env=env, capture_output=True, check=True).stdout
    )


def claimed(case: Probe) -> tuple[Version, str, bool]:
    """What the records say of a probe: its oldest runtime, why, and whether an older one may be silently wrong."""
    rewrite(program := Program(load_model(case.model), CPU))
    needs = operator_requirements(program)
    loads = settle_oldest(program.model, CPU, [])
    oldest = max([*needs, loads], key=lambda need: need.version)
    return oldest.version, oldest.reason, any(need.silent for need in needs)


def outcome(want: list, got: list | None) -> str:
    if got is None:
        return "refused"
    close = (
        a.shape == b.shape and np.abs(a - b).max(initial=0) <= 2e-2 * np.abs(a).max(initial=0)
        for a, b in zip(want, got)
    )
    return "right" if all(close) else "wrong"


def check_forms(versions: list[str], wheels: Path) -> list[str]:
    cases = list(probes())
    claims, expected, faults = [claimed(case) for case in cases], run_all(cases), []
    faults += [f"{case.title}: the installed runtime refuses it" for case, want in zip(cases, expected) if want is None]
    unproven = {reason: since for since, reason, _ in claims if since > OLDEST}
    titles = (
        f"{name.removeprefix('ms.')} with {form.title}"
        for name, record in OPERATORS.items()
        for form in record.forms
        if form.since > OLDEST
    )
    faults += [f"no probe has {title}" for title in titles if title not in unproven]
    for text in versions:
        version = Version.parse(text)
        for case, (since, reason, silent), want, got in zip(
            cases, claims, expected, run_all(cases, environment(text, wheels))
        ):
            found = outcome(want, got) if want else "right"
            if found != "right" and (version >= since or (found == "wrong" and not silent)):
                faults.append(f"{text}: {case.title} is {found}, and the records say from {since} ({reason})")
            if found != "right" and version == (since.major, since.minor - 1):
                unproven.pop(reason, None)
    before = {f"{since.major}.{since.minor - 1}": reason for reason, since in unproven.items()}
    return faults + [f"{text} computes {reason} already" for text, reason in before.items() if text in versions]


def check_models(models: list[Path]) -> int:
    """Runs with the wheel under test first on the path."""
    faults = blocks = fused = 0
    for path in models:
        try:
            result = optimize(path, strict=True)
        except OptionError as error:
            print(f"  {path.name}: {error}")
            continue
        signature = read_signature(load_model(path))
        newest = optimize(path, runtime=str(NEWEST), verify=False)
        verdict = check(Reference.record(path, signature, Comparison(), target=CPU), newest.model)
        is_old = Version.parse(result.runtime.written_for) < Version.parse(newest.runtime.oldest)
        if result.verification.status != "passed" or not (
            "does not load" in verdict.reason if is_old else verdict.status == "passed"
        ):
            faults += 1
            print(f"  {path.name}: {result.verification}; written for {NEWEST}: {verdict}")
        blocks, fused = blocks + result.attention.fused + len(result.attention.left), fused + result.attention.fused
    print(f"  {fused} of {blocks} blocks fused; {faults} of {len(models)} models wrong", flush=True)
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["forms", "models", "models-here"])
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--versions", default=",".join(f"1.{minor}" for minor in range(OLDEST.minor, NEWEST.minor)))
    parser.add_argument("--wheels", type=Path, default=Path(tempfile.gettempdir()) / "onnxruntime-wheels")
    args = parser.parse_intermixed_args()
    if args.what == "models-here":
        return check_models(args.models)
    if args.what == "forms":
        faults = check_forms(args.versions.split(","), args.wheels)
        print(*dict.fromkeys(faults), f"{len(faults)} faults", sep="\n")
        return len(faults)
    failed = 0
    for version in args.versions.split(","):
        print(f"ONNX Runtime {version}:", flush=True)
        command = [sys.executable, __file__, "models-here", *args.models]
        failed += subprocess.run(command, env=environment(version, args.wheels)).returncode
    return failed


if __name__ == "__main__":
    sys.exit(bool(main()))
