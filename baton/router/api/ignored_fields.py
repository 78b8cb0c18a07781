"""Logs the name of each unknown request field once, so that an operator can see what clients expect."""

import logging
import threading
from collections.abc import Iterable
from itertools import islice

logger = logging.getLogger(__name__)

MAX_LOGGED_NAMES = 256
_MAX_NAME_LENGTH = 64

# Fields that clients are known to send, at any depth, and that ask nothing of the reply.
_HARMLESS = frozenset(
    {
        # Labels, billing and storage.
        *("client_metadata", "diagnostics", "inference_geo", "request_id", "service_tier", "speed", "store"),
        *("access_programs", "billing_policy", "fallbacks", "server_timeout_minutes", "storage_routing"),
        # Hints for a cache or a decoder.
        *("cache_control", "prediction", "prompt_cache_options", "prompt_cache_retention"),
        *("disable_any_whitespace", "disable_fallback", "guided_decoding_backend", "spaces_between_special_tokens"),
        # Wishes about presentation.
        *("display", "eager_input_streaming", "generate_summary", "include_obfuscation", "summary", "verbosity"),
        # Permission to shorten a history. Baton never does, and reports an overflow instead.
        *("context_management", "truncation"),
        # Bookkeeping that clients send back with a history.
        *("annotations", "caller", "citations", "encrypted_content", "execution", "id", "index", "logprobs", "parsed"),
        *("parsed_arguments", "phase", "provider_specific_fields", "reasoning_details", "signature", "status"),
    }
)

_logged: set[str] = set()
_lock = threading.Lock()


def log_ignored(names: Iterable[str], path: str) -> None:
    """`path` is that of the object which holds them."""
    with _lock:
        for name in islice(names, MAX_LOGGED_NAMES):
            if len(_logged) == MAX_LOGGED_NAMES:
                return
            name = name[:_MAX_NAME_LENGTH]
            if name in _HARMLESS or name in _logged:
                continue
            _logged.add(name)
            logger.warning("ignoring the unknown field %a in %s", name, path or "requests")
            if len(_logged) == MAX_LOGGED_NAMES:
                logger.warning("%d unknown fields have been named, and no more will be", MAX_LOGGED_NAMES)
