"""What a chat's `tools` and `tool_choice` ask for."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field

from orchestrator.api.http.bodies import Fields, Json
from orchestrator.errors import InvalidRequest

_CHOICES = '"none", "auto", "required", or {"type": "function", "function": {"name": ...}}'


class Function(Fields):
    name: Annotated[str, Field(min_length=1)]
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class _Tools(Fields):
    tools: list[_Tool] = Field(default_factory=list)
    parallel_tool_calls: bool = True


class ToolChoice(NamedTuple):
    functions: list[Function]
    """The tools that may be called."""
    required: bool
    parallel: bool

    @classmethod
    def parse(cls, body: Json) -> Self:
        asked = _Tools.parse(body)
        functions = {tool.function.name: tool.function for tool in asked.tools}
        if len(functions) < len(asked.tools):
            raise InvalidRequest("tools: two of them have the same name", "tools")

        def offered(named: Any) -> Function:
            match named:
                case {"function": {"name": str(name)}} if name in functions:
                    return functions[name]
                case {"function": {"name": str(name)}}:
                    raise InvalidRequest(f"tool_choice: {name[:200]!r} is not among the tools", "tool_choice")
            raise InvalidRequest(f"tool_choice: must be {_CHOICES}", "tool_choice")

        match choice := body.get("tool_choice"):
            case None | "auto" | "required":
                return cls(list(functions.values()), choice == "required", asked.parallel_tool_calls)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}}:
                return cls(list(map(offered, allowed)), mode == "required", asked.parallel_tool_calls)
        return cls([offered(choice)], required=True, parallel=False)


def offers_tools(body: Json) -> bool:
    """Whether the model may call a tool."""
    choice = body.get("tool_choice")
    if not body.get("tools") and choice not in (None, "none", "auto"):
        raise InvalidRequest('tool_choice: without tools it must be "none" or "auto"', "tool_choice")
    return bool(body.get("tools")) and choice != "none"
