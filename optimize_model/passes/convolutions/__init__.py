"""Convolutions that need less arithmetic, or that reach a faster kernel."""
