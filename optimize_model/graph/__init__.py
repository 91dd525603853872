"""The graph core: loading and saving, symbolic facts, and the rewrite driver."""
