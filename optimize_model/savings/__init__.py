"""Leaves out work that cannot reach an output, or that the graph does several times over."""
