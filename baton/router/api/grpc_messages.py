"""Translates between protobuf messages and the text layer."""

import json
from typing import Any

from baton.errors import RequestError
from baton.proto import inference_pb2 as pb
from baton.router.api.choice import Delta
from baton.router.api.fields import Fields
from baton.router.api.json_input import read_object
from baton.router.api.reply import Reply
from baton.router.api.service import TextService
from baton.router.api.token_names import TokenNames


def read_request(request: pb.GenerateRequest, service: TextService) -> Reply:
    """Restate the request as its HTTP twin, so that one reader checks both."""
    body: dict[str, Any] = {
        field.name: list(value) if field.is_repeated else value for field, value in request.ListFields()
    }
    kind = request.WhichOneof("input")
    if kind is None:
        raise RequestError("input", "one of text, token_ids and chat is required")
    del body[kind]
    if kind == "chat":
        return service.chat(Fields(body | _chat_fields(request.chat) | {"logprobs": "top_logprobs" in body}))
    body["prompt"] = request.text if kind == "text" else list(request.token_ids.ids)
    body["logprobs"] = body.pop("top_logprobs", None)
    try:
        return service.completion(Fields(body))
    except RequestError as error:
        if field := {"prompt": kind, "logprobs": "top_logprobs"}.get(error.field):
            raise RequestError(field, str(error).partition(": ")[2]) from None
        raise


def _chat_fields(chat: pb.Chat) -> dict[str, Any]:
    effort = chat.reasoning_effort
    return {
        "messages": [_message_fields(message) for message in chat.messages],
        "tools": [_tool_fields(tool, index) for index, tool in enumerate(chat.tools)],
        "reasoning_effort": int(effort) if effort.isdecimal() and len(effort) <= 3 else effort or None,
        "chat_template_kwargs": _optional_object(chat.chat_template_kwargs, "chat_template_kwargs"),
    }


def _message_fields(message: pb.Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in message.tool_calls
    ]
    given = {field.name: value for field, value in message.ListFields()}
    return given | {"content": message.content, "tool_calls": calls}


def _tool_fields(tool: pb.Tool, index: int) -> dict[str, Any]:
    parameters = _optional_object(tool.parameters, f"tools[{index}].parameters")
    return {"function": {"name": tool.name, "description": tool.description or None, "parameters": parameters}}


def _optional_object(text: str, field: str) -> dict[str, Any] | None:
    return read_object(text.encode(), field) if text else None


def write_delta(delta: Delta, names: TokenNames) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        index=delta.index,
        text=delta.text,
        reasoning_content=delta.reasoning,
        token_ids=delta.tokens,
        finish_reason=delta.finish_reason,
    )
    for _, call in delta.tool_calls:
        response.tool_calls.add(id=call.id, name=call.name, arguments=json.dumps(call.arguments, ensure_ascii=False))
    for token, entry in zip(delta.tokens, delta.logprobs, strict=False):  # none, unless they were asked for
        chosen, *top = (
            pb.Candidate(token_id=candidate, token=names.name(candidate), logprob=value)
            for candidate, value in zip([token, *entry.top_ids], [entry.chosen, *entry.top_values], strict=True)
        )
        response.logprobs.add(chosen=chosen, top=top)
    return response
