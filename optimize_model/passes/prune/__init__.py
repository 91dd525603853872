"""Removes work that no output reads: rows and padding."""
