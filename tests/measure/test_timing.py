import itertools
import re

import pytest
from command import call, refusal, reported, small
from harness import BERT, EXPORTS

from optimize_model import optimize
from optimize_model.measure.timing import NotTimed, Stopwatch, Workload, benchmark
from optimize_model.models.roles import read_signature
from optimize_model.runtime import session as runtime
from optimize_model.storage import load_model
from optimize_model.targets import CPU, Target

GPT2 = EXPORTS / "gpt2-optimum-eager-op14.onnx"


def test_the_benchmark_alternates_and_takes_medians(monkeypatch):
    order = []

    def clock(session, feeds):
        order.append(session)
        return 6.0 if session is order[0] else 2.0

    monkeypatch.setattr(runtime.Session, "milliseconds", clock)
    timing = benchmark(Stopwatch(read_signature(load_model(GPT2)), CPU, None, Workload()), GPT2, GPT2)
    assert (timing.before_ms, timing.after_ms, timing.ratio) == (6, 2, 3)
    assert timing.workload.startswith("batch 1, length 1, past ")
    assert [session is order[0] for session in order[:4]] == [True, False, False, True]


def test_the_benchmark_says_why_it_cannot_run(monkeypatch):
    signature = read_signature(load_model(BERT))
    with pytest.raises(NotTimed):
        benchmark(Stopwatch(signature, CPU, None, Workload()), BERT, small())
    monkeypatch.setattr("optimize_model.measure.timing.has_gpu", lambda: False)
    with pytest.raises(NotTimed, match="a GPU"):
        benchmark(Stopwatch(signature, Target("cuda"), None, Workload()), BERT, BERT)


@pytest.mark.parametrize(
    ("times", "warning"),
    [([1410.0, 705.0, 705.0, 1410.0], ""), ([1.0, 2.0, 2.0, 1.0], "is slower"), ([1.0, 2.0, 1.0, 3.0], "too noisy")],
)
def test_the_figures_agree_and_doubts_are_warnings(times, warning, monkeypatch):
    clock = itertools.cycle(times)
    monkeypatch.setattr(runtime.Session, "milliseconds", lambda session, feeds: next(clock))
    outcome = call(BERT, "--dry-run", "--benchmark")
    shown = re.search(r"speed: (\S+)x \(([\d,.]+) ms before, ([\d,.]+) ms after", outcome.stdout)
    ratio, before, after = (float(figure.replace(",", "")) for figure in shown.groups())
    assert ratio == pytest.approx(before / after, abs=0.01)
    assert warning in outcome.stderr and bool(outcome.stderr) == bool(warning)


def test_the_user_sets_the_workload_and_sees_where_the_time_goes(tmp_path):
    report = reported(tmp_path, BERT, "--dry-run", "--benchmark", "--threads", 1, "--batch", 3, "--length", 9)
    timing = report["models"][0]["result"]["timing"]
    assert (timing["threads"], timing["workload"]) == (1, "batch 3, length 9")
    assert "Softmax" in timing["before_by_operator"] and "Softmax" not in timing["after_by_operator"]
    assert sum(timing["after_by_operator"].values()) == pytest.approx(1, abs=0.01)


def test_remove_padding_is_timed_on_a_padded_batch(tmp_path):
    report = reported(tmp_path, BERT, "--dry-run", "--benchmark", "--remove-padding", "--batch", 3, "--length", 16)
    assert report["models"][0]["result"]["timing"]["workload"].endswith("(3x16 tokens, 44% padding)")


def test_a_workload_that_cannot_be_timed():
    assert "pass --benchmark too" in refusal(call(BERT, "--dry-run", "--threads", 2), 2)
    assert "give another --batch or --length" in optimize(BERT, benchmark=True, length=9999).warnings[0]


@pytest.mark.parametrize(("before", "after", "rounds"), [(4000, 2000, 3), (4000, 3800, 7), (40, 20, 7)])
def test_only_a_long_job_with_a_wide_lead_is_timed_in_few_rounds(before, after, rounds):
    stopwatch, runs = Stopwatch(read_signature(load_model(BERT)), CPU, None, Workload()), []
    assert stopwatch.gain(lambda: runs.append(None) or before, lambda: after, 1.03) == before / after
    assert len(runs) == rounds
