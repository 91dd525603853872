"""Fusions read what a region of the graph computes and say it in one operator."""
