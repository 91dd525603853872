"""What models are run on: generated samples, the user's data, and a model's own text."""
