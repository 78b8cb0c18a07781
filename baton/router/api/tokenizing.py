"""The /tokenize and /detokenize routes."""

from typing import Any

from baton.errors import RequestError
from baton.router.api.fields import Fields
from baton.router.api.openai.chat_input import read_chat
from baton.router.api.prompts import counting_limits
from baton.router.api.service import TextService
from baton.router.api.token_ids import check_token_ids, take_token_ids
from baton.router.api.traffic import RequestContext
from baton.router.api.unsupported import UNSUPPORTED


async def tokenize(request: Fields, service: TextService, context: RequestContext) -> dict[str, Any]:
    limits = service.begin(request, context).limits
    if "messages" in request:
        chat = await context.work(lambda: read_chat(request, service.chat_builder()))
        request.finish(UNSUPPORTED)
        tokens = await service.chat_tokens(chat, context)
    else:
        text, add_special_tokens = request.require("prompt", str), request.take("add_special_tokens", bool, True)
        request.finish(UNSUPPORTED)
        counting = counting_limits(limits)
        prompt = await context.work(lambda: service.prompts.plain(text, "prompt", counting, add_special_tokens))
        tokens = prompt.tokens
    return {"tokens": list(tokens), "count": len(tokens), "max_model_len": limits.max_length}


async def detokenize(request: Fields, service: TextService, context: RequestContext) -> dict[str, Any]:
    limits = service.begin(request, context).limits

    def decode() -> str:
        tokens = take_token_ids(request, "tokens")
        if len(tokens) > limits.max_length:
            raise RequestError("tokens", f"are more than the maximum context length of {limits.max_length}")
        request.finish({"skip_special_tokens": None})
        check_token_ids(tokens, limits, "tokens")
        return service.prompts.tokenizer_for("tokens").decode(tokens)

    return {"prompt": await context.work(decode)}
