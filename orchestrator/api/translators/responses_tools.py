"""The Responses API's tools and calls. A chat knows only functions, so every tool that the client runs becomes one."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.api.http.bodies import Json
from orchestrator.api.translators.reply import as_written
from orchestrator.api.translators.request import Tools, items, named_tool, refusal, unreadable

if TYPE_CHECKING:
    from openai.types.responses import ResponseCustomToolCallParam, ResponseFunctionToolCallParam
    from openai.types.responses.response_input_item_param import ToolSearchCall

    Call = ResponseFunctionToolCallParam | ResponseCustomToolCallParam | ToolSearchCall

SEARCH = "tool_search"
_USUAL_NAMESPACE = "functions"
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_VERBATIM = "_verbatim"
"""This ends the id of a custom call whose `input` is all its arguments, because they were not `_ONE_TEXT`."""
_TOOLS = {"function": "a name", "custom": "a name", "namespace": "a name and tools", SEARCH: 'execution "client"'}


class Origin(NamedTuple):
    """The tool that a chat's function stands for."""

    kind: str
    name: str
    namespace: str | None


def function_name(name: str, namespace: object) -> str:
    return f"{namespace}.{name}" if namespace and namespace != _USUAL_NAMESPACE else name


class ResponsesTools(Tools):
    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[str, Origin] = {}
        self._with_grammar: set[str] = set()

    def read(self, tools: object, place: str, *, is_listed: bool = True) -> list[str]:
        """Add the tools, and return the names of their functions."""
        names = []
        for tool, inner in items(tools, place):
            match tool:
                case {"type": "namespace", "name": str(), "tools": list(members)}:
                    names += [self._read(*member, tool, is_listed) for member in items(members, f"{inner}.tools")]
                case {"type": "web_search", "external_web_access": False}:
                    pass  # Codex offers this by default. It may search only the server's own cache, and there is none.
                case _:
                    names.append(self._read(tool, inner, {}, is_listed))
        return names

    def _read(self, tool: Any, place: str, namespace: Json, is_listed: bool) -> str:
        notes: list[object] = [namespace.get("description")]
        match tool:
            case {"type": "function", "name": str(name)}:
                parameters = tool.get("parameters")
                if parameters is None and tool.get("input_schema"):
                    raise refusal(f"{place}.input_schema", "a function has its schema in parameters")
            case {"type": "custom", "name": str(name)}:
                parameters = _ONE_TEXT
            case {"type": "tool_search", "execution": "client"}:
                name, parameters = SEARCH, tool.get("parameters")
            case _:
                raise unreadable(tool, place, _TOOLS)
        notes.append(tool.get("description"))
        function = function_name(name, namespace.get("name"))
        if isinstance(grammar := tool.get("format"), dict) and grammar.get("definition"):
            notes.append(f"The input follows this {grammar.get('syntax')} grammar:\n{grammar['definition']}")
            self._with_grammar.add(function)
        described = {"description": "\n".join(map(str, filter(None, notes))) or tool.get("description")}
        self.add(function, tool | described, parameters, is_listed=is_listed and not tool.get("defer_loading"))
        self.origins[function] = Origin(tool["type"], name, namespace.get("name"))
        return function

    def choice(self, choice: Any) -> object:
        """Return the chat's `tool_choice`."""
        match choice:
            case "auto" | "none" | "required":
                self._check_forced(self.origins if choice == "required" else ())
                return choice
            case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
                names = list(map(_chosen, tools))
                self._check_forced(names if mode == "required" else ())
                return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named_tool, names))}}
            case str():
                raise refusal("tool_choice", 'must be "none", "auto", "required" or an object')
        self._check_forced([name := _chosen(choice)])
        return named_tool(name)

    def _check_forced(self, names: Iterable[str]) -> None:
        """A forced call is promised to fit its tool, and no grammar can bind the text inside a JSON string."""
        if found := self._with_grammar.intersection(names):
            raise refusal("tool_choice", f"the grammar of {min(found)[:200]!r} cannot be enforced; drop its format")


def _chosen(tool: Any) -> str:
    match tool:
        case {"type": "function" | "custom", "name": str(name)}:
            return function_name(name, tool.get("namespace"))
    raise unreadable(
        tool, "tool_choice", {"function": "a name", "custom": "a name", "allowed_tools": "a mode and tools"}
    )


def call_item(origin: Origin, call_id: str, arguments: str) -> "Call":
    """Write a chat's call as the item that its tool's kind has."""
    if origin.kind == SEARCH:
        written = as_written(arguments)
        return {"type": "tool_search_call", "call_id": call_id, "execution": "client", "arguments": written}
    item: ResponseFunctionToolCallParam | ResponseCustomToolCallParam
    if origin.kind == "function":
        item = {"type": "function_call", "call_id": call_id, "name": origin.name, "arguments": arguments}
    else:
        match json.loads(arguments):
            case {"input": str(text), **others} if not others:
                pass
            case _:
                call_id, text = call_id + _VERBATIM, arguments
        item = {"type": "custom_tool_call", "call_id": call_id, "name": origin.name, "input": text}
    if origin.namespace:
        item["namespace"] = origin.namespace
    return item


def custom_arguments(call_id: str, text: str) -> object:
    """Return the arguments from which `call_item` made a custom call's input."""
    return text if call_id.endswith(_VERBATIM) else {"input": text}
