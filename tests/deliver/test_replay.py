import json

import pytest
from command import call, refusal, reported, small
from data_files import export, text_file
from decoder_graphs import whisper
from harness import BERT
from storage_models import save

from optimize_model import FusionOptions, OptionError, optimize
from optimize_model.config import Config, Step


def test_a_config_survives_json():
    config = Config(
        disable=["b", "a"], quantize="int8", left_out=[Step("gelu", "Erf 'e'")], level=3, external_data=".data"
    )
    assert Config.from_json(json.loads(json.dumps(config.to_json()))) == config


def test_a_config_of_another_type_is_refused():
    with pytest.raises(OptionError, match="not a dict"):
        optimize(small(), config={"float16": True})


def test_a_report_gives_each_model_of_a_folder_its_own_config(tmp_path):
    for name in "ab":
        (tmp_path / "in" / name).mkdir(parents=True)
        save(small(), tmp_path / "in" / name / "model.onnx")
    report = reported(tmp_path, tmp_path / "in", "--dry-run", "--no-verify")
    report["models"][1]["result"]["config"]["disable"] = ["drop-identity"]
    (tmp_path / "report.json").write_text(json.dumps(report))
    result = optimize(tmp_path / "in", config=tmp_path / "report.json", verify=False)
    assert ["drop-identity" in found.rules for found in result.models.values()] == [True, False]


def test_a_calibrated_search_is_replayed_from_the_same_data(tmp_path):
    model, data = export(tmp_path, "llama-optimum-sdpa-op18"), ("--data", text_file(tmp_path, 32))
    first, second, stored = (tmp_path / name for name in ("first.onnx", "second.onnx", "report.json"))
    reported(tmp_path, model, first, *data, "--quantize", "int4", "--max-loss", 0.5, "--no-verify")
    assert "pass the same --data" in refusal(call(model, second, "--config", stored), 2)
    assert call(model, second, "--config", stored, *data, "--no-verify").exit_code == 0
    assert first.read_bytes() == second.read_bytes()


def test_the_reports_own_flags_may_be_given_again(tmp_path):
    whisper(source := tmp_path / "export")
    flags = "--genai", "--runtime", "1.32.1", "--no-verify"  # The encoder's Config has neither as it is given.
    reported(tmp_path, source, first := tmp_path / "first", *flags)
    assert call(source, second := tmp_path / "second", *flags, "--config", tmp_path / "report.json").exit_code == 0
    assert all(path.read_bytes() == (second / path.name).read_bytes() for path in first.iterdir())


@pytest.mark.parametrize("name", ["draft", "loader", "data_field"])
def test_what_chose_the_files_or_the_samples_must_be_given_again(tmp_path, name):
    models = [{"input": "m.onnx", "result": {"config": {"fitted_to": ["--data"]}}}]
    (stored := tmp_path / "report.json").write_text(json.dumps({"schema": 1, "options": {name: "x"}, "models": models}))
    assert f"--{name.replace('_', '-')} x" in refusal(call(BERT, "--dry-run", "--config", stored), 2)


def test_a_report_from_before_configs_is_replayed_from_its_flags(tmp_path):
    flags = {"disable": ["always-mask", "pack-projections"], "target": "cpu", "runtime": None, "strict": True}
    result = {"runtime": {"written_for": "1.23"}}
    old = {"schema": 1, "version": "0.2.0", "options": flags, "models": [{"input": "m.onnx", "result": result}]}
    (stored := tmp_path / "old.json").write_text(json.dumps(old))
    options = FusionOptions(disable=["pack-projections"], enable=["skip-full-mask"])
    assert optimize(BERT, config=stored, verify=False).config == Config.of(options, runtime="1.23")


@pytest.mark.parametrize(
    ("content", "flags", "status", "cause"),
    [
        ('{"float61": true}', [], 1, "unknown entry"),
        ('{"float16": "yes"}', [], 1, "wrong type"),
        ('{"left_out": [["gelu"]]}', [], 1, "wrong type"),
        ('{"schema": 1, "models": 3}', [], 1, "neither a report"),
        ("{", [], 1, "not valid JSON"),
        ('{"disable": ["nothing"]}', [], 2, "no rule is called"),
        ("{}", ["--float16"], 2, "contradicts --config"),
        ("{}", ["--tune"], 2, "without a search"),
    ],
)
def test_a_config_that_cannot_be_replayed(tmp_path, content, flags, status, cause):
    (stored := tmp_path / "config.json").write_text(content)
    assert cause in refusal(call(BERT, "--dry-run", "--config", stored, *flags), status)
