"""MkDocs hooks that replace each `<!-- generated: name -->` in a page with a reference made from the code."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from typing import Any

import click
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from typing_extensions import is_typeddict

import orchestrator
from orchestrator import errors
from orchestrator.api.app import openapi_document
from orchestrator.cli.commands import cli
from orchestrator.cli.options import describe, flag
from orchestrator.client import episode_shapes, shapes
from orchestrator.client.trainer import AsyncCalls
from orchestrator.protocol import audits, catalog, scores
from orchestrator.protocol.operations import ARGUMENTS, queue_for
from orchestrator.protocol.rollouts import Labels, Routing, Sampling
from orchestrator.settings import SECTIONS

Schema = dict[str, Any]

INTERNAL = {
    "Client": "runs|submit|send_rollout|snapshot|check|find_policy|version_source",
    "Handle": "of_result|watch|read|read_async",
}
"""These members have docstrings and public names, because other packages of Regatta call them. Trainers do not."""


def prose(text: str | None) -> str:
    """Escape what Markdown would take for HTML, which is any angle bracket outside a code span."""
    parts = (text or "").split("`")
    return "`".join(part if index % 2 else escape(part, quote=False) for index, part in enumerate(parts))


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    cells = ([" ".join(prose(cell).replace("|", "\\|").split()) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def client() -> Iterator[str]:
    exported = [getattr(orchestrator, name) for name in orchestrator.__all__]
    calls = [orchestrator.Client, AsyncCalls, *(each for each in exported if not is_typeddict(each))]
    modules = shapes, episode_shapes, audits, catalog, scores
    results = [each for module in modules for each in vars(module).values() if is_typeddict(each)]
    failures = [each for each in vars(errors).values() if isinstance(each, type)]
    for each in dict.fromkeys([*calls, *results, *failures]):
        if not each.__name__.startswith("_"):
            # The fields of a result are all public, whereas a method without a docstring is internal.
            options = {"show_if_no_docstring": each in results}
            options["filters"] = ["!^_", f"!^({INTERNAL.get(each.__name__, '')})$"]
            yield f"::: {each.__module__}.{each.__name__}\n    options: {json.dumps(options)}"


def commands() -> Iterator[str]:
    cli.list_commands(click.Context(cli))  # This loads the client's commands, which mkdocs-click would miss.
    options = {"module": "orchestrator.cli.commands", "command": "cli", "prog_name": "regatta", "depth": 1}
    yield "::: mkdocs-click\n" + "".join(f"    :{name}: {value}\n" for name, value in options.items())


def settings() -> Iterator[str]:
    listed = set()
    for section in SECTIONS:
        yield f"## {section.__name__.removesuffix('Settings').replace('Api', 'API')}\n\n{prose(section.__doc__)}"
        own = {name: field for name, field in section.model_fields.items() if name not in listed}
        listed |= set(own)
        yield table(("Flag", "Meaning"), [(f"`{flag(name)}`", describe(field)) for name, field in own.items()])


def tasks() -> Iterator[str]:
    def arguments(task: str) -> str:
        if task == "regatta.generate":
            return "`prompt_token_ids`, and [a rollout's fields](sampling.md#fields)"
        return ", ".join(f"`{name}`" for name in ARGUMENTS[task].model_fields)

    yield table(("Task", "Queue", "Arguments"), [(f"`{t}`", f"`{queue_for(t)}`", arguments(t)) for t in ARGUMENTS])


def field_rows(schema: Schema, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    for name, field in schema.get("properties", {}).items():
        default = "" if field.get("default") in (None, "", [], {}) else f"`{json.dumps(field['default'])}`"
        required = name in schema.get("required", ())
        yield f"`{prefix}{name}`", "required" if required else default, field.get("description", "")
        if "$ref" in field:
            inner = openapi_document()["components"]["schemas"][field["$ref"].rpartition("/")[2]]
            yield from field_rows(inner, f"{prefix}{name}.")


def fields(title: str, schema: Schema) -> str:
    rows = list(field_rows(schema))
    return table((title, "Default", "Meaning"), rows) if rows else ""


def sampling() -> Iterator[str]:
    for part in (Sampling, Routing, Labels):
        yield prose(part.__doc__)
        yield fields("Field", part.model_json_schema())


def route_text(route: Schema) -> str:
    query = {each["name"]: each["schema"] | each for each in route.get("parameters", ()) if each["in"] == "query"}
    bodies = [fields("Field", each["schema"]) for each in route.get("requestBody", {}).get("content", {}).values()]
    summary = prose(f"{route['summary']} {route['description']}")
    return "\n\n".join([summary, *bodies, fields("Query", {"properties": query})])


def routes() -> Iterator[str]:
    """Routes that are described alike are spellings of one another, and share an entry."""
    families: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path, methods in openapi_document()["paths"].items():
        for method, route in methods.items():
            families[route["tags"][0]][route_text(route)].append(f"`{method.upper()} {path}`")
    for family, entries in families.items():
        yield f"## {family}"
        yield from (f"### {', '.join(sorted(titles))}\n\n{text}" for text, titles in entries.items())


GENERATORS = {each.__name__: each for each in (client, commands, settings, tasks, sampling, routes)}


def on_files(files: Files, config: MkDocsConfig) -> None:
    changelog = Path(config.docs_dir).with_name("CHANGELOG.md")
    files.append(File.generated(config, "changelog.md", abs_src_path=str(changelog)))


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"(?m)^<!-- generated: (\w+) -->$", lambda match: "\n\n".join(GENERATORS[match[1]]()), markdown)
