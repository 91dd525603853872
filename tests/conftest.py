import gc
import os

import pytest

from optimize_model.runtime.session import has_gpu

# A rule that crashes or never settles fails the test, in the commands that a test starts too.
os.environ["OPTIMIZE_MODEL_STRICT_DRIVER"] = "1"


def pytest_collection_finish():
    gc.freeze()  # so that the collector does not walk the modules and the tests again and again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs onnxruntime-gpu and a CUDA device")


@pytest.fixture
def no_gpu(monkeypatch):
    """Makes verification for CUDA take the expansions on a machine with a GPU too."""
    monkeypatch.setattr("optimize_model.runtime.session.has_gpu", lambda: False)
