"""Folders of models, and the files beside them."""
