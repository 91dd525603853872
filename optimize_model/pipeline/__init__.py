"""One model from input to output: the order of passes, the loop of attempts, and the result."""
