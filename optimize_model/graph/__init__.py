"""The graph core: symbolic facts, views, and the rewrite driver."""
