"""Replaces the core operators with the target's kernels, and works around the runtime's faults."""
