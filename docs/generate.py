"""MkDocs hooks that replace each `<!-- generated: name -->` in a page with a reference made from the code."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import orchestrator
from orchestrator import errors
from orchestrator.api.app import create_api
from orchestrator.cli.commands import cli
from orchestrator.cli.options import describe, flag
from orchestrator.client import shapes
from orchestrator.client.trainer import AsyncCalls
from orchestrator.protocol.operations import ARGUMENTS, queue_for
from orchestrator.protocol.rollouts import Labels, Routing, Sampling
from orchestrator.settings import SECTIONS

Schema = dict[str, Any]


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
    others = [each for module in (shapes, errors) for each in vars(module).values() if isinstance(each, type)]
    for each in dict.fromkeys([orchestrator.Client, AsyncCalls, *exported, *others]):
        if each.__module__.startswith("orchestrator.") and not each.__name__.startswith("_"):
            # The fields of a result are all public, whereas a method without a docstring is internal.
            is_result = issubclass(each, dict) if isinstance(each, type) else False
            yield f"::: {each.__module__}.{each.__name__}\n    options: {{show_if_no_docstring: {is_result}}}"


def commands() -> Iterator[str]:
    cli.list_commands(click.Context(cli))  # This loads the client's commands, which mkdocs-click would miss.
    options = {"module": "orchestrator.cli.commands", "command": "cli", "prog_name": "regatta", "depth": 1}
    yield "::: mkdocs-click\n" + "".join(f"    :{name}: {value}\n" for name, value in options.items())


def settings() -> Iterator[str]:
    for section in SECTIONS:
        yield f"## {section.__name__.removesuffix('Settings').replace('Api', 'API')}\n\n{prose(section.__doc__)}"
        rows = [(f"`{flag(name)}`", describe(field)) for name, field in section.model_fields.items()]
        yield table(("Flag", "Meaning"), rows)


def tasks() -> Iterator[str]:
    def arguments(task: str) -> str:
        if task == "regatta.generate":
            return "`prompt_token_ids`, and [a rollout's fields](sampling.md#fields)"
        return ", ".join(f"`{name}`" for name in ARGUMENTS[task].model_fields)

    yield table(("Task", "Queue", "Arguments"), [(f"`{t}`", f"`{queue_for(t)}`", arguments(t)) for t in ARGUMENTS])


def fields(properties: dict[str, Schema]) -> str:
    def default(schema: Schema) -> str:
        return "" if schema.get("default") is None else f"`{json.dumps(schema['default'])}`"

    rows = [(f"`{name}`", default(each), each.get("description", "")) for name, each in properties.items()]
    return table(("Field", "Default", "Meaning"), rows) if rows else ""


def sampling() -> Iterator[str]:
    for part in (Sampling, Routing, Labels):
        yield prose(part.__doc__)
        yield fields(part.model_json_schema()["properties"])


def routes() -> Iterator[str]:
    document = create_api(SimpleNamespace(connection=None, settings=None)).openapi()
    families = defaultdict(list)
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            families[route.get("tags", ["Other"])[0]].append((f"{method.upper()} {path}", route))
    for family, members in families.items():
        yield f"## {family}"
        for title, route in members:
            yield f"### `{title}`\n\n{prose(route['summary'])}\n\n{prose(route.get('description'))}"
            yield fields({each["name"]: each["schema"] | each for each in route.get("parameters", ())})


GENERATORS = {each.__name__: each for each in (client, commands, settings, tasks, sampling, routes)}


def on_files(files: Files, config: MkDocsConfig) -> None:
    changelog = Path(config.docs_dir).with_name("CHANGELOG.md")
    files.append(File.generated(config, "changelog.md", abs_src_path=str(changelog)))


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"(?m)^<!-- generated: (\w+) -->$", lambda match: "\n\n".join(GENERATORS[match[1]]()), markdown)
