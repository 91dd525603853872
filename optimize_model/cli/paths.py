"""The type of every argument that names a file."""

from pathlib import Path

import click


def path(text: str) -> Path:
    """An unset shell variable must not come to mean the current folder. Storage checks the rest."""
    if not text:
        raise click.BadParameter("the path is empty")
    return Path(text)
