"""The flags that change a model's inputs or outputs."""
