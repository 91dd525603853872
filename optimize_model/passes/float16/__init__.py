"""`--float16`: `ranges` measures the activations, `plan` decides what stays float32, and `convert` does the rest."""
