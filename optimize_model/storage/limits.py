"""The largest input that is accepted. Each limit is far above what real models need."""

MAX_SUBGRAPH_DEPTH = 24
"""If, Loop and Scan bodies inside each other, after inlining. Protobuf itself gives up at about 32."""

MAX_FUNCTION_DEPTH = 64
"""Local functions that call each other. Recursion is never accepted."""

MAX_NODES = 1_000_000
"""Nodes in all graphs, after inlining."""

MAX_SINGLE_FILE_BYTES = 2_000_000_000
"""A larger output uses external data. Protobuf stops at 2 GiB, and a runtime needs room to add to the graph."""
