"""`--quantize` with `--data`: runs the model layer by layer, and chooses and rounds each weight's form."""

from .calibrator import Calibration, Probes, calibrate
from .neurons import NeuronOrder, order_neurons

__all__ = ["Calibration", "NeuronOrder", "Probes", "calibrate", "order_neurons"]
