"""Runs models to learn their sameness, their loss in the task's terms, their time, and how to quantize them."""
