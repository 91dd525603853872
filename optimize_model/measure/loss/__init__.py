"""What a lossy flag costs: the shipped files do the original's job on real inputs, and are judged in its terms."""

from .measurement import Accuracy, LayerCost, Measurement
from .meter import Meter
from .metric import Metric

__all__ = ["Accuracy", "LayerCost", "Measurement", "Meter", "Metric"]
