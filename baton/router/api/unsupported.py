"""Top-level request fields that would change the reply, and so are refused wherever they go unread."""

from typing import Any

# Each has the value that asks for nothing. With None, that is false or an empty value.
UNSUPPORTED: dict[str, Any] = {
    # Read by one of Baton's APIs, and a mistake in the others.
    **dict.fromkeys(("input", "instructions", "messages", "prompt", "system", "tools")),
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens", "max_tokens", "stop", "stop_sequences")),
    **dict.fromkeys(("add_special_tokens", "chat_template_kwargs", "continue_final_message", "echo", "logprobs")),
    **dict.fromkeys(("output_config", "output_format", "reasoning", "reasoning_effort", "response_format")),
    **dict.fromkeys(("return_token_ids", "text", "thinking", "thinking_token_budget")),
    "add_generation_prompt": True,
    "n": 1,
    "top_logprobs": 0,
    # OpenAI's and Anthropic's, that need state on the server or a hosted service.
    **dict.fromkeys(("background", "compaction", "container", "conversation", "previous_response_id", "thread")),
    **dict.fromkeys(("audio", "mcp_servers", "moderation", "web_search_options")),
    "modalities": ["text"],
    # OpenAI's older ones.
    **dict.fromkeys(("functions", "suffix")),
    "best_of": 1,
    "function_call": "none",
    # vLLM's.
    **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors", "prompt_logprobs", "use_beam_search")),
    **dict.fromkeys(("chat_template", "documents", "mm_processor_kwargs", "prompt_embeds", "truncate_prompt_tokens")),
    **dict.fromkeys(("guided_whitespace_pattern", "include_stop_str_in_output", "structural_tag")),
    **dict.fromkeys(("kv_transfer_params", "vllm_xargs")),
    "include_reasoning": True,
    "length_penalty": 1,
    # SGLang's, Dynamo's and llama.cpp's.
    **dict.fromkeys(("custom_logit_processor", "custom_params", "lora_path", "no_stop_trim", "nvext", "stop_regex")),
    **dict.fromkeys(("ebnf", "grammar", "json_schema", "max_new_tokens", "n_predict", "regex")),
    "mirostat": 0,
    "repeat_penalty": 1,
    "separate_reasoning": True,
    "top_a": 0,
    "typical_p": 1,
}
