"""`--quantize`: `plan` chooses the weights, `weights` rounds them, and `rewrite` replaces their readers."""
