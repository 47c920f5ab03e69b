"""Turns the settings classes into command-line options."""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from orchestrator.errors import InvalidRequest, StartupError


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _as_tags(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, str] | None:
    tags = {name: text for name, colon, text in (one.partition(":") for one in given) if colon}
    if len(tags) < len(given):
        raise click.UsageError("each --tag is NAME:TEXT, with a name of its own")
    return tags or None


tags_option = click.option(
    "--tag", "tags", multiple=True, metavar="NAME:TEXT", callback=_as_tags, help="Kept in the archive. May be repeated."
)


def _option(name: str, field: FieldInfo) -> Callable[[Any], Any]:
    if field.annotation is bool:
        return click.option(flag(name), is_flag=True, default=None, help=field.description)
    shown = "" if field.default_factory or field.default is None else f" Default: {field.default}."
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    return click.option(flag(name), metavar="|".join(choices) or "VALUE", help=f"{field.description}{shown}")


def _build(section: type[BaseSettings], options: dict[str, Any]) -> BaseSettings:
    given = {name: value for name in section.model_fields if (value := options.pop(name)) is not None}
    try:
        return section(**given)
    except ValidationError as error:
        problem = InvalidRequest.from_validation(error)
        name = problem.field or ""
        source = flag(name) if name in given else f"REGATTA_{name.upper()}"
        raise StartupError(source + problem.message.removeprefix(name)) from None


def with_settings(*sections: type[BaseSettings]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add an option for each setting, and pass the command one object per section ahead of its other arguments."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**options: Any) -> None:
            command(*[_build(section, options) for section in sections], **options)

        decorated: Callable[..., None] = run
        for section in reversed(sections):
            for name, field in reversed(section.model_fields.items()):
                decorated = _option(name, field)(decorated)
        return decorated

    return decorate
