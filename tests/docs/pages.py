"""The written pages, and the snippets in them."""

import re
import shlex
from typing import NamedTuple

from tests.stack import ROOT

PAGES = ["README.md", "CHANGELOG.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]

_BLOCK = re.compile(r"^(<!-- not run: .+? -->\n)?```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Snippet(NamedTuple):
    language: str
    code: str
    marked_not_run: bool


def read(page):
    return (ROOT / page).read_text()


def snippets(page, language=None):
    found = [Snippet(kind, code, bool(mark)) for mark, kind, code in _BLOCK.findall(read(page))]
    return [snippet for snippet in found if language in (None, snippet.language)]


def prose(page):
    return _BLOCK.sub("", read(page))


def code_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def shell_lines(code):
    """The words of each command line in a shell snippet."""
    lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]
