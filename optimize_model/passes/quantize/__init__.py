"""`--quantize`: `plan` chooses the weights, `weights` and `rounding` round them, and `rewrite` replaces their readers.

With `--data`, `precision.calibration` has written a recipe for each weight beforehand.
"""
