"""`--quantize` with `--data`: runs the model layer by layer, and chooses and rounds each weight's form."""

from .calibrator import Calibration, Probes, calibrate

__all__ = ["Calibration", "Probes", "calibrate"]
