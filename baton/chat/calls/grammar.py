"""The grammar of a call to one tool, in a model's own format."""

import json
from typing import Any

from baton.chat.calls.formats import CallFormat, Elements
from baton.chat.calls.parameters import Values, argument_schema, argument_values, tool_schema
from baton.chat.conversation import Function
from baton.chat.lark import GrammarError, Lark, any_of, check_property_count
from baton.chat.schemas import COMBINERS, Branch, Schema, allowed_types, branches, properties_of, rewritten

# A grammar that lists a call's elements cannot enforce these.
_OBJECT_KEYWORDS = {"minProperties", "maxProperties", "patternProperties", "dependentRequired", "dependentSchemas"}
_BEYOND_ELEMENTS = {*_OBJECT_KEYWORDS, "propertyNames", "dependencies", "not", "if", "enum", "const", *COMBINERS}
_ANY_NAME = "\0"
_ROOT = "#/$defs/parameters"


def call_grammar(lark: Lark, call_format: CallFormat, function: Function, strict: bool) -> str:
    """Without the wrapper. Unless `strict`, it enforces what it can of the schema. Raises GrammarError."""
    name, root = function["name"], tool_schema(function)
    check_property_count(root)
    newline = "" if call_format.is_bare else "\n"
    if call_format.arguments_key:
        head = f'{newline}{{"name": {json.dumps(name, ensure_ascii=False)}, "{call_format.arguments_key}": '
        return " ".join([lark.text(head), lark.json(root | {"type": "object"}, strict), lark.text("}")])

    if strict and '"oneOf":' in json.dumps(root):  # `branches` takes it for anyOf, which is right if none overlap
        lark.check_enforceable(root | {"type": "object"})
    elements, bodies = call_format.elements, []
    for branch in branches(root, root):
        if strict and (unknown := _BEYOND_ELEMENTS.intersection(keyword for part in branch for keyword in part)):
            raise GrammarError(f"{name}: {min(unknown)} cannot be enforced at the top of a tool's parameters")
        if "object" in allowed_types(branch) and (body := _body(lark, elements, branch, root, strict)) is not None:
            bodies.append(lark.rule(body))
    if not bodies:
        raise GrammarError(f"{name}: no arguments satisfy its schema")
    head = lark.markup(f"{elements.separator}{elements.call_tag(name)}{elements.separator}")
    if not elements.call:
        return f"{head} {any_of(bodies)}"
    end = lark.markup(elements.call_end[0])
    blank_line = "" if elements.newline else r'"\n"?'  # DSML has one in a call without arguments
    return " ".join([head, any_of(bodies), blank_line, end])


def _body(lark: Lark, elements: Elements, branch: Branch, root: Schema, strict: bool) -> str | None:
    """The elements in the order declared. None if the branch requires an argument that it also rules out."""
    lists = (part["required"] for part in branch if isinstance(part.get("required"), list))
    required = dict.fromkeys(str(name) for names in lists for name in names)
    names = dict.fromkeys(name for part in branch for name in properties_of(part)) | required
    body = []
    for name in names:
        if not name or not set(name).isdisjoint("\"'<>\n\0"):
            raise GrammarError(f"this model cannot write the parameter name {name!r}")
        values = argument_values(argument_schema(branch, name), root, strict)
        if values.types:
            body.append(_element(lark, elements, name, values, root, strict) + ("" if name in required else "?"))
        elif name in required:
            return None
    if not names and not strict and (values := argument_values(argument_schema(branch, ""), root, strict)).types:
        return f"{_element(lark, elements, _ANY_NAME, values, root, strict)}*"
    return " ".join(body)


def _element(lark: Lark, elements: Elements, name: str, values: Values, root: Schema, strict: bool) -> str:
    def opening(is_string: bool) -> str:
        before, any_name, after = elements.parameter_tag(name, is_string).partition(_ANY_NAME)
        return f"{lark.markup(before)} /\\w+/ {lark.markup(after)}" if any_name else lark.markup(before)

    closing = elements.newline + elements.parameter_end[0]
    is_free = [] in values.text_rules
    rules = [[]] if is_free else values.text_rules
    texts = [lark.text_through(closing, *map(lark.regex, each)) for each in rules]
    if values.texts and not is_free:
        texts.append(lark.text_through(closing, lark.terminal(lark.one_text_of(values.texts) or '""')))
    options = [f"{opening(True)} {any_of(texts)}"] if texts else []
    if values.json and (elements.marks_strings or not is_free):  # unmarked free text covers every other value
        options.append(f"{opening(False)} {lark.json(_standalone(values.json, root), strict)} {lark.markup(closing)}")
    return f"({any_of(options)} {lark.text(elements.separator)})"


def _standalone(alternatives: list[Schema], root: Schema) -> Schema:
    """One schema for the alternatives, which carries along what their references point to."""

    def move_reference(schema: Schema) -> Any:
        target = schema.get("$ref")
        return schema | {"$ref": _ROOT + target[1:]} if isinstance(target, str) and target.startswith("#") else schema

    schema = {"anyOf": alternatives}
    moved = rewritten(schema, move_reference)
    return schema if moved == schema else moved | {"$defs": {"parameters": rewritten(root, move_reference)}}
