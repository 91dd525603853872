"""The rewrites that are no fusions, and the ordered table of all passes. Nothing here runs a model."""
