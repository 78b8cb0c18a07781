"""Shows each kind of Responses tool to the model as a plain function, and remembers what it was."""

from typing import Literal

from msgspec import Struct

from baton.chat.conversation import Function
from baton.errors import RequestError
from baton.router.api.chat_request import ChatBuilder
from baton.router.api.fields import Fields
from baton.router.api.limits import MAX_TOOLS
from baton.router.api.tools import ToolName, add_function, known_tool, read_function, read_parameters

CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool
TOOL_SEARCH = "tool_search"

ToolKind = Literal["function", "custom", "tool_search"]

# Codex offers these hosted tools unasked, whatever the provider, and works without them.
_SKIPPED_TYPES = ("web_search", "image_generation")


class Tool(Struct, frozen=True):
    """A tool as the client knows it."""

    kind: ToolKind
    name: str
    namespace: str = ""


def function_name(name: str, namespace: str) -> str:
    """The name that the model knows a tool by."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}  # by function name

    def find(self, called: str) -> Tool:
        """The tool that a model's call means. Models sometimes leave a namespace out."""
        if called in self._tools:
            return self._tools[called]
        matches = [tool for tool in self._tools.values() if tool.name == called]
        return matches[0] if len(matches) == 1 else Tool("function", called)

    def read_chosen_tool(self, choice: Fields) -> str:
        choice.take("type", Literal["function", "custom"])
        name, namespace = choice.require("name", str), choice.take("namespace", str, "")
        tool = self.find(function_name(name, namespace))
        return known_tool(function_name(tool.name, tool.namespace), self._tools, choice.path("name"))

    def read_tools(self, owner: Fields, chat: ChatBuilder) -> dict[str, Function]:
        """The functions for the `tools` of a request or of an input item."""
        functions: dict[str, Function] = {}
        for fields in owner.sections("tools", MAX_TOOLS):
            kind = fields.take("type", str, "function")
            if kind == "namespace":
                namespace = fields.require("name", ToolName)
                for member in fields.sections("tools", MAX_TOOLS):
                    member_kind = member.take("type", Literal["function", "custom"], "function")
                    self._read_tool(member, member_kind, namespace, functions, chat)
            elif kind in ("function", "custom"):
                self._read_tool(fields, kind, "", functions, chat)
            elif kind == TOOL_SEARCH:
                if fields.take("execution", str) == "client":  # on the server it has nothing to find: all are shown
                    self._read_tool(fields, kind, "", functions, chat)
            elif not kind.startswith(_SKIPPED_TYPES):
                raise RequestError(fields.path("type"), "hosted and built-in tools are not supported")
            if len(self._tools) > MAX_TOOLS:
                raise RequestError(owner.path("tools"), f"the limit is {MAX_TOOLS} tools")
        return functions

    def _read_tool(
        self, fields: Fields, kind: ToolKind, namespace: str, functions: dict[str, Function], chat: ChatBuilder
    ) -> None:
        if kind == "function":
            function = read_function(fields)
        elif kind == "custom":
            function = _custom_function(fields)
        else:
            description, parameters = fields.take("description", str, ""), read_parameters(fields, "parameters")
            function = {"name": TOOL_SEARCH, "description": description, "parameters": parameters}
        tool = Tool(kind, function["name"], namespace)
        function["name"] = function_name(tool.name, namespace)
        add_function(functions, function, fields.path("name"))
        self._tools[function["name"]] = tool
        if fields.take("strict", bool):
            chat.strict_tools.add(function["name"])
        fields.take("defer_loading", bool)
        fields.finish()


def _custom_function(tool: Fields) -> Function:
    """A custom tool takes free text. Its grammar, if it has one, is shown to the model but not enforced."""
    function, text_format = read_function(tool), tool.section("format")
    description = "The tool's whole input, as plain text."
    if text_format.take("type", Literal["text", "grammar"]) == "grammar":
        syntax = text_format.require("syntax", Literal["lark", "regex"])
        description += f" It must follow this {syntax} grammar:\n{text_format.require('definition', str)}"
    properties = {CUSTOM_INPUT: {"type": "string", "description": description}}
    return function | {"parameters": {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}}
