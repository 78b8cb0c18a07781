"""Each way of writing tool calls, as data. One parser reads them all, and one grammar builder constrains them."""

from msgspec import Struct

Tag = tuple[str, ...]  # every spelling that is read; grammars and prompts use the first


class Elements(Struct, frozen=True, kw_only=True):
    """The tags of a call that has an element for each argument. An opening tag is given up to its name."""

    call: Tag  # empty if the name follows the wrapper's opening, and the wrapper's closing ends the call
    call_end: Tag
    parameter: Tag
    parameter_end: Tag
    name_attribute: str = ""  # what follows an opening tag, with {} for the name
    newline: str = ""  # around a value, and no part of it
    marks_strings: bool = False  # whether an attribute says that a value is a string, and not JSON
    between_key_and_value: tuple[str, ...] = ()  # these tags take the place of `name_attribute`
    separator: str = "\n"  # between elements

    def call_tag(self, name: str) -> str:
        return f"{self.call[0]}{self.name_attribute.format(name)}>" if self.call else name

    def parameter_tag(self, name: str, is_string: bool) -> str:
        if self.between_key_and_value:
            return "".join([self.parameter[0], name, *self.between_key_and_value])
        mark = f' string="{str(is_string).lower()}"' if self.marks_strings else ""
        return f"{self.parameter[0]}{self.name_attribute.format(name)}{mark}>{self.newline}"


class CallFormat(Struct, frozen=True, kw_only=True):
    """Whichever body a model was trained on, elements or JSON, the parser reads both."""

    opening: Tag  # of the wrapper around calls
    closing: Tag
    elements: Elements
    arguments_key: str = ""  # if a call's body is a JSON object, the key that follows "name"
    shared_wrapper: bool = False  # whether one wrapper holds all the calls

    @property
    def is_bare(self) -> bool:
        """Whether a call is the whole reply, with at most an opening token before it."""
        return not self.closing

    @property
    def markers(self) -> tuple[str, ...]:
        elements = self.elements
        return *self.opening, *elements.parameter, *elements.between_key_and_value, *elements.parameter_end


_XML = Elements(
    call=("<function",),
    call_end=("</function>",),
    parameter=("<parameter",),
    parameter_end=("</parameter>",),
    name_attribute="={}",
    newline="\n",
)

# Hermes, Qwen2.5 and Qwen3
JSON_CALLS = CallFormat(opening=("<tool_call>",), closing=("</tool_call>",), elements=_XML, arguments_key="arguments")
# Qwen3.5 and Qwen3-Coder
XML_CALLS = CallFormat(opening=("<tool_call>",), closing=("</tool_call>",), elements=_XML)
LLAMA3_CALLS = CallFormat(opening=("<|python_tag|>",), closing=(), elements=_XML, arguments_key="parameters")
_KEYS_AND_VALUES = Elements(
    call=(),
    call_end=("</tool_call>",),
    parameter=("<arg_key>",),
    between_key_and_value=("</arg_key>", "<arg_value>"),
    parameter_end=("</arg_value>",),
    separator="",
)
GLM_CALLS = CallFormat(opening=("<tool_call>",), closing=("</tool_call>",), elements=_KEYS_AND_VALUES)
# A call is a message of its own, whose header has the name and whose body is the arguments.
HARMONY_CALLS = CallFormat(opening=("<|channel|>",), closing=("<|call|>",), elements=_XML)
