"""The calls, commands, flags, routes and files that the manual names exist, also in snippets that cannot run here."""

import ast
import inspect
import re
import subprocess
from importlib.util import find_spec
from itertools import takewhile

import click
import pytest

from orchestrator import Client
from orchestrator.cli.commands import cli
from orchestrator.client.tasks import Options
from tests.docs.pages import PAGES, code_spans, prose, read, shell_lines, snippets
from tests.stack import ROOT

MAX_WORDS = 25_000
FOREIGN_FLAGS = {"--volumes", "--no-recreate", "--enforce-eager", "--lora", "--log", "--again", "--parts"}
"""These belong to Compose, to vLLM, to the examples and to the benchmarks."""

each_page = pytest.mark.parametrize("page", PAGES)


def shell_text(page):
    """Every command line of a page, in a snippet or in a sentence."""
    lines = [" ".join(words) for each in snippets(page, "sh") for words in shell_lines(each.code)]
    return "\n".join([*lines, *code_spans(page)])


def commands():
    context = click.Context(cli)
    return {name: cli.get_command(context, name) for name in cli.list_commands(context)}


def flags_of(command):
    return {"--help", *(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))}


@each_page
def test_calls_fit_the_clients_signatures(page):
    nodes = (node for snippet in snippets(page, "python") for node in ast.walk(ast.parse(snippet.code)))
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if name := re.fullmatch(r"client\.(\w+)", ast.unparse(call.func)):
            keywords = {keyword.arg: None for keyword in call.keywords}
            bound = inspect.signature(getattr(Client, name[1])).bind("self", *call.args, **keywords)
            assert bound.arguments.get("options", {}).keys() <= Options.__optional_keys__


def test_the_clients_attributes_exist(reader):
    names = {name for page in PAGES for name in re.findall(r"`client\.(\w+)", prose(page))}
    assert "signature" in names
    assert [name for name in names if not hasattr(reader.client, name)] == []


@each_page
def test_commands_and_flags_exist(page):
    known = commands()
    for name, rest in re.findall(r"\bregatta ([a-z-]+)(.*)", shell_text(page)):
        words = takewhile(lambda word: word not in ("&&", "|", ">"), rest.split())
        if not name.startswith("-"):
            assert {word for word in words if word.startswith("-")} <= flags_of(known[name])
    alone = {span.split()[0] for span in code_spans(page) if span.startswith("--")}
    assert alone - FOREIGN_FLAGS - {flag for command in known.values() for flag in flags_of(command)} == set()


@each_page
def test_targets_and_modules_exist(page):
    targets = set(re.findall(r"(?m)^([\w-]+):", read("Makefile")))
    for named in re.findall(r"(?m)^make((?: [a-z-]+)+)", shell_text(page)):
        assert set(named.split()) <= targets
    assert [name for name in re.findall(r"python -m ([\w.]+)", shell_text(page)) if not find_spec(name)] == []


def test_routes_exist(reader):
    served = [*reader.http.get("/openapi.json").json()["paths"], "/openapi.json"]
    routes = [re.sub(r"{.*?}", "[^/]+", path) for path in served]
    others = {"/weights", "/healthcheck", "/chat/completions", "/models"}  # A folder, Flower's, and an episode's two.
    for page in PAGES:
        spans = (re.fullmatch(r"(?:[A-Z]+ )?(/[\w/{}.]+)", span) for span in code_spans(page))
        paths = {span[1] for span in spans if span} | set(re.findall(r"(?::8000|_API_URL)(/v1/[\w/$]+)", read(page)))
        assert [path for path in paths - others if not any(re.fullmatch(route, path) for route in routes)] == [], page


@each_page
def test_files_exist(page):
    folders = "orchestrator|workers|examples|tests|benchmarks|docs"
    named = [span for span in code_spans(page) if re.fullmatch(rf"({folders})/[\w/.-]*", span)]
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_readmes_links_lead_to_headings():
    """MkDocs checks the links of the other pages."""
    links = re.findall(r"\]\(([\w/.-]+)(?:#([\w-]+))?\)", read("README.md"))
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(path))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_pages_that_other_files_cite_exist():
    folders = ["orchestrator", "workers", "examples", "benchmarks", "scripts", "tests", ".ci"]
    files = [path.name for path in ROOT.iterdir() if path.is_file()]
    search = ["grep", "-rhoIE", r"\bdocs/[a-z/_-]+\.(md|svg|png)", *folders, *files]
    cited = set(subprocess.run(search, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split())
    assert [path for path in cited if not (ROOT / path).exists()] == []


def test_the_manual_stays_short():
    assert sum(len(read(page).split()) for page in PAGES) <= MAX_WORDS
