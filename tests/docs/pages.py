"""Reads the README and the pages of docs/: their examples, links and headings."""

import re
import shlex
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

_BLOCK = re.compile(
    r"^(?P<mark><!-- not run\b.*-->\n+)?"
    r"(?: *```(?P<language>\w*)\n(?P<fenced>(?s:.*?))^ *```$|(?<=\n\n)(?P<indented>(?: {4}.*\n)+))",
    re.MULTILINE,
)
# Where the commands are in a block of each language.
_COMMAND_LINES = {"yaml": r"\brun: (.*)", "diff": r"^\+ (.*)", "console": r"^\$ (.*)"}
_SHELLS = ("", "sh", "bash", "shell")


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    may_run: bool

    @property
    def is_script(self):
        """Whether it has shell syntax that only a shell can run."""
        return self.language in _SHELLS and bool(re.search(r"^(for|if|while) ", self.text, re.MULTILINE))

    def commands(self):
        """Each simple command as a list of words, without its comment and its redirections."""
        text = self.text.replace("\\\n", " ")
        pattern = _COMMAND_LINES.get(self.language, "(.+)" if self.language in _SHELLS else None)
        for line in re.findall(pattern, text, re.MULTILINE) if pattern else ():
            words = shlex.shlex(line, posix=True, punctuation_chars=True)
            words.whitespace_split = True
            command = []
            for word in words:
                if word in ("&&", "||", "|", ";"):
                    yield command
                    command = []
                elif word in (">", ">>", "<"):
                    next(words)
                else:
                    command.append(word)
            if command:
                yield command


def blocks(text):
    return [
        Block(found["language"] or "", textwrap.dedent(found["fenced"] or found["indented"]), not found["mark"])
        for found in _BLOCK.finditer(text)
    ]


def prose(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """The targets that lie in the repository."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in target]


def anchors(page):
    """Those that GitHub gives the headings."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{name}-{index}" if index else name for name, count in counts.items() for index in range(count)}
