"""Every script imports this first. It runs the package's module by path, since export environments lack the package."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).parents[1] / "optimize_model" / "telemetry.py"))
