"""`--quantize`: `plan` gives each weight a `Scheme`, `rounding` rounds it, and `rewrite` replaces its readers.

With data, `measure.calibration` has written a recipe for each weight beforehand.
"""
