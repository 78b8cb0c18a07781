"""Translates between protobuf messages and the text layer."""

import base64
from collections.abc import Iterator
from typing import Any

from baton.chat.events import CallArguments, CallStart, ContentText, ReasoningText
from baton.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.router.api.choice import Delta
from baton.router.api.fields import Fields
from baton.router.api.grpc.parsing import parse_request
from baton.router.api.json_input import read_object
from baton.router.api.openai.requests import start_chat, start_completion
from baton.router.api.reply import Reply
from baton.router.api.service import TextService
from baton.router.api.token_ids import to_array
from baton.router.api.token_names import TokenNames
from baton.router.api.tools import new_call_id
from baton.router.api.traffic import RequestContext
from baton.sampling import Logprobs

_BASE64_PIECE_BYTES = 3 * 2**16  # one pass over a large image would hold the GIL

OpenCalls = dict[int, tuple[str, list[str]]]  # by choice: the name of its call, and the arguments so far


async def read_request(data: bytes, service: TextService, context: RequestContext) -> Reply:
    """Restate a serialised GenerateRequest as the equivalent HTTP body, so that one reader checks both."""
    max_length = service.backend.limits().max_length
    kind, fields = await context.work(lambda: _read_fields(data, max_length))
    if kind == "chat":
        return await start_chat(fields, service, context)
    try:
        return await start_completion(fields, service, context)
    except RequestError as error:
        if field := {"prompt": kind, "logprobs": "top_logprobs"}.get(error.field):
            raise RequestError(field, str(error).partition(": ")[2]) from None
        raise


def _read_fields(data: bytes, max_length: int) -> tuple[str, Fields]:
    request = parse_request(data, max_length)
    kind = request.WhichOneof("input")
    if kind is None:
        raise RequestError("input", "one of text, token_ids and chat is required")
    return kind, Fields(_body(request, kind))


def _body(request: pb.GenerateRequest, kind: str) -> dict[str, Any]:
    body: dict[str, Any] = {
        field.name: list(value) if field.is_repeated else value for field, value in request.ListFields()
    }
    given = body.pop(kind)
    body["logit_bias"] = {str(token): bias for token, bias in request.logit_bias.items()}
    if schema := body.pop("json_schema", ""):
        described = {"schema": read_object(schema.encode(), "json_schema")}
        body["response_format"] = {"type": "json_schema", "json_schema": described}
    if kind == "chat":
        return body | _chat_fields(request.chat) | {"logprobs": "top_logprobs" in body}
    try:
        body["prompt"] = given if kind == "text" else to_array(given.ids)
    except OverflowError:
        raise RequestError("token_ids", "holds an id that is outside the vocabulary") from None
    body["logprobs"] = body.pop("top_logprobs", None)
    return body


def _chat_fields(chat: pb.Chat) -> dict[str, Any]:
    effort = chat.reasoning_effort
    named = chat.WhichOneof("choice") == "call_tool"
    return {
        "messages": [_message_fields(message, index) for index, message in enumerate(chat.messages)],
        "tools": [_tool_fields(tool, index) for index, tool in enumerate(chat.tools)],
        "tool_choice": {"function": {"name": chat.call_tool}} if named else chat.tool_choice or None,
        "parallel_tool_calls": chat.parallel_tool_calls if chat.HasField("parallel_tool_calls") else None,
        "reasoning_effort": int(effort) if effort.isdecimal() and len(effort) <= 3 else effort or None,
        "chat_template_kwargs": _optional_object(chat.chat_template_kwargs, "chat_template_kwargs"),
    }


def _message_fields(message: pb.Message, index: int) -> dict[str, Any]:
    if message.content and message.parts:
        raise RequestError(f"messages[{index}].parts", "cannot be used together with content")
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in message.tool_calls
    ]
    given = {field.name: value for field, value in message.ListFields() if field.name != "parts"}
    return given | {"content": list(map(_part_fields, message.parts)) or message.content, "tool_calls": calls}


def _part_fields(part: pb.Part) -> dict[str, Any]:
    match part.WhichOneof("part"):
        case "image":
            return {"type": "image_url", "image_url": _data_url(part.image)}
        case "image_url":
            return {"type": "image_url", "image_url": part.image_url}
        case _:
            return {"type": "text", "text": part.text}


def _data_url(image: bytes) -> str:
    pieces = (image[start : start + _BASE64_PIECE_BYTES] for start in range(0, len(image), _BASE64_PIECE_BYTES))
    return "".join(["data:;base64,", *(base64.b64encode(piece).decode() for piece in pieces)])


def _tool_fields(tool: pb.Tool, index: int) -> dict[str, Any]:
    parameters = _optional_object(tool.parameters, f"tools[{index}].parameters")
    function = {"name": tool.name, "description": tool.description or None, "parameters": parameters}
    return {"function": function | {"strict": tool.strict}}


def _optional_object(text: str, field: str) -> dict[str, Any] | None:
    return read_object(text.encode(), field) if text else None


def write_delta(delta: Delta, names: TokenNames, open_calls: OpenCalls) -> pb.GenerateResponse:
    """A call is sent whole. Until it ends it waits in `open_calls`."""
    # Assigning to fields, and only to those in use, is cheaper than keyword arguments.
    response = pb.GenerateResponse()
    response.text = delta.text
    response.token_ids.extend(delta.tokens)
    if delta.index:
        response.index = delta.index
    if delta.finish_reason:
        response.finish_reason = delta.finish_reason
    for event in delta.events:
        if type(event) is ContentText:
            response.text += event.text
        elif type(event) is ReasoningText:
            response.reasoning_content += event.text
        elif type(event) is CallStart:
            open_calls[delta.index] = (event.name, [])
        elif type(event) is CallArguments:
            open_calls[delta.index][1].append(event.text)
        else:
            name, arguments = open_calls.pop(delta.index)
            response.tool_calls.add(id=new_call_id(), name=name, arguments="".join(arguments))
    if delta.logprobs:
        response.logprobs.extend(_token_logprobs(delta.tokens, delta.logprobs, names))
    if echo := delta.echo:
        response.text = echo.text + delta.text
        response.prompt_token_ids.extend(echo.tokens)
        if echo.logprobs:
            response.prompt_logprobs.extend(_token_logprobs(echo.tokens[1:], echo.logprobs, names))
    return response


def _token_logprobs(tokens: list[int], entries: list[Logprobs], names: TokenNames) -> Iterator[pb.TokenLogprobs]:
    for token, entry in zip(tokens, entries, strict=True):
        chosen, *top = (
            pb.Candidate(token_id=candidate, token=names.name(candidate), logprob=value)
            for candidate, value in zip([token, *entry.top_ids], [entry.chosen, *entry.top_values], strict=True)
        )
        yield pb.TokenLogprobs(chosen=chosen, top=top)
