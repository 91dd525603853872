"""What each target can run, and the lowering of neutral operators to its kernels."""
