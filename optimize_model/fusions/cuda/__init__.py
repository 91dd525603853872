"""Fusions into operators that only the CUDA provider has."""
