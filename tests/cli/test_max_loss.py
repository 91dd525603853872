import numpy as np
import onnx
import pytest
from command import call, refusal, reported, small
from data_files import archives, export, text_file

from optimize_model import FusionOptions, optimize


@pytest.fixture
def decoder(tmp_path):
    return export(tmp_path, "llama-optimum-sdpa-op18"), tmp_path / "out.onnx", "--data", text_file(tmp_path, 64)


@pytest.fixture
def product(tmp_path):
    onnx.save(small(), model := tmp_path / "model.onnx")
    rng = np.random.default_rng(0)
    data = archives(tmp_path / "data", [{"x": rng.normal(size=(9, 32)).astype(np.float32)} for _ in range(8)])
    return model, tmp_path / "out.onnx", "--data", data


def test_a_tighter_bound_buys_more_bits(tmp_path, decoder):
    loose = reported(tmp_path, *decoder, "--quantize", "int4", "--max-loss", 1)["models"][0]["result"]
    bound = loose["accuracy"]["loss"] / 4
    report = reported(tmp_path, *decoder, "--quantize", "int4", "--max-loss", bound)
    tight = report["models"][0]["result"]
    assert report["exit_status"] == 0 and bound / 4 < tight["accuracy"]["figures"]["kl_divergence"] <= bound
    assert tight["after"]["size"] > loose["after"]["size"]
    shares = [layer["share"] for layer in tight["accuracy"]["costliest_layers"]]
    assert shares == sorted(shares, reverse=True) and 0 < sum(shares) <= 1


def test_a_missed_bound_is_status_3_and_nothing_is_written(tmp_path, product):
    outcome = call(*product, "--float16", "--max-loss", 1e-9)
    assert outcome.exit_code == 3 and "misses --max-loss 1e-09" in outcome.stderr
    assert "on 2 held-out outputs" in outcome.stdout and "too few to tell" in outcome.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "model.onnx"]


def test_data_is_verified_and_timed_without_a_lossy_flag(product, monkeypatch):
    monkeypatch.setattr("optimize_model.measure.timing._SECONDS", 0)
    plain, with_data = optimize(product[0]), optimize(product[0], data=product[3], benchmark=True)
    assert with_data.verification.samples > plain.verification.samples and with_data.accuracy is None
    assert with_data.timing.workload == "the inputs in data"


def test_float16_takes_its_ranges_from_the_data(tmp_path):
    rng, options = np.random.default_rng(0), FusionOptions(float16=True)
    data = archives(tmp_path / "data", [{"x": rng.normal(0, 1e6, (2, 32)).astype(np.float32)} for _ in range(8)])
    assert optimize(small(), data=data, options=options).accuracy.loss < 1e-2


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--time-limit", "9"], "pass --fastest"), (["--float16", "--max-loss", "nan"], "above 0")],
)
def test_wrong_usage(product, flags, message):
    assert message in refusal(call(*product, *flags), 2)
    assert "pass --data" in refusal(call(*product[:2], "--float16", "--max-loss", "0.1"), 2)


def test_no_data_file_is_overwritten(product):
    model, output, *data = product
    before = (victim := data[1] / "3.npz").read_bytes()
    assert "overwrite" in refusal(call(model, victim, *data), 2)
    assert "overwrite" in refusal(call(model, output, *data, "--report", victim), 2)
    assert victim.read_bytes() == before
