"""Finds the Config to ship: proposers amend a Candidate, and look at its verdict, its loss or its time."""
