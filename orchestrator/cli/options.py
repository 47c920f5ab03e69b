"""Makes command-line options of pydantic fields, so that a help text and a default are written once."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from orchestrator.errors import InvalidRequest, StartupError
from orchestrator.protocol.rollouts import tags_of
from orchestrator.settings import variable

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_TYPES: dict[object, Any] = {int: click.INT, float: click.FLOAT, Path: click.Path()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def describe(field: FieldInfo) -> str:
    """A field's description on one line, with its default if that is a text or a number."""
    text, default = " ".join(str(field.description).split()), field.default
    if type(default) not in (str, int, float):
        return text
    return f"{text} Default: {default:g}." if isinstance(default, float) else f"{text} Default: {default}."


def _types(annotation: object) -> Iterator[Any]:
    """Yield the types that Click has for an annotation, or for those inside it."""
    if get_origin(annotation) is Literal:
        yield click.Choice(get_args(annotation))
    elif isinstance(annotation, type) and annotation in _TYPES:
        yield _TYPES[annotation]
    for inner in get_args(annotation):
        yield from _types(inner)


def _option(name: str, field: FieldInfo, **more: Any) -> Decorator:
    kind = next(_types(field.annotation), click.STRING)
    shown = "|".join(kind.choices) if isinstance(kind, click.Choice) else kind.name.upper()
    usual: dict[str, Any] = {"type": kind, "metavar": shown, "help": describe(field)} | more
    if field.annotation is bool:
        return click.option(flag(name), is_flag=True, default=None, help=usual["help"])
    return click.option(flag(name), multiple=get_origin(field.annotation) is list, **usual)


def _all_of(options: list[Decorator]) -> Decorator:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def options_for(shape: type[BaseModel], *names: str) -> Decorator:
    """Add an option for each of these fields. The command gets `None` for one that is not given, or `()` for a list."""
    return _all_of([_option(name, shape.model_fields[name]) for name in names])


def _as_tags(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, str] | None:
    try:
        return tags_of(given) or None
    except InvalidRequest:
        raise click.UsageError("each --tag is NAME:TEXT, with a name of its own") from None


_TAG_HELP = "A tag by which the archive and an abort find the rollouts. It may be repeated."
tags_option = click.option("--tag", "tags", multiple=True, metavar="NAME:TEXT", callback=_as_tags, help=_TAG_HELP)


def _build(section: type[BaseSettings], options: dict[str, Any]) -> BaseSettings:
    given = {name: value for name in section.model_fields if (value := options.pop(name)) is not None}
    try:
        return section(**given)
    except ValidationError as error:
        problem = InvalidRequest.from_validation(error)
        name = problem.field or ""
        source = flag(name) if name in given else variable(name)
        raise StartupError(source + problem.message.removeprefix(name)) from None


def with_settings(*sections: type[BaseSettings]) -> Decorator:
    """Add an option for each setting, and pass the command one object per section ahead of its other arguments."""
    # A setting stays text, so that its class checks a flag and a variable alike.
    options = [
        _option(name, field, type=click.STRING, help=f"{describe(field)} Variable: {variable(name)}.")
        for section in sections
        for name, field in section.model_fields.items()
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            command(*[_build(section, given) for section in sections], **given)

        return _all_of(options)(run)

    return decorate
