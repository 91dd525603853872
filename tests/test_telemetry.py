import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from optimize_model.telemetry import SWITCHES

ROOT = Path(__file__).parents[1]
SCRIPTS = [path for path in sorted(ROOT.glob("scripts/*.py")) if '__name__ == "__main__"' in path.read_text()]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_runtime_process_starts_with_telemetry_off():
    program = (
        "from optimize_model.runtime.process import process; worker = process(); worker.request('about', limit=60); "
        "print(open(f'/proc/{worker._child.pid}/environ').read())"
    )
    switched_on = os.environ | dict.fromkeys(SWITCHES, "0")
    printed = subprocess.check_output([sys.executable, "-c", program], env=switched_on, text=True)
    assert {f"{name}={value}" for name, value in SWITCHES.items()} <= set(printed.split("\0"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_script_turns_telemetry_off_before_it_imports_a_library(script):
    imports = (node for node in ast.parse(script.read_text()).body if isinstance(node, ast.Import | ast.ImportFrom))
    first = next(node for node in imports if getattr(node, "module", "") != "__future__")
    assert ast.unparse(first) == "import no_telemetry"
