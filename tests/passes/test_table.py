"""Any one pass can be disabled."""

from functools import cache

import pytest
from harness import BERT, EXPORTS, rewritten

from optimize_model.config import Config
from optimize_model.measure.sameness import Reference, check
from optimize_model.models.export import Part
from optimize_model.passes.table import cpu_table, optional_names
from optimize_model.search.verdict import comparison
from optimize_model.targets import CPU

MODELS = [BERT, EXPORTS / "gpt2-optimum-eager-op14.onnx"]


@cache
def reference(model, wanted):
    return Reference.record(model, Part(model).signature, wanted, target=CPU)


@cache
def names_that_matter(model):
    """A rule that never fires on the model changes nothing by its absence."""
    return {"all", *rewritten(model).rules, *(stage.name for stage in cpu_table() if stage.when)}


@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.stem)
def test_the_results_hold_without_any_one_name(model):
    failed = {}
    for name in names_that_matter(model) & optional_names().keys():
        verdict = check(reference(model, comparison(Config(disable=[name]))), rewritten(model, disable=[name]).model)
        if verdict.status != "passed":
            failed[name] = verdict.reason
    assert failed == {}
