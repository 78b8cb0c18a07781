"""Translates the file that TensorRT-LLM's disaggregated server reads."""

import difflib
import logging
from pathlib import Path
from typing import Any

from baton.config.document import Entry
from baton.config.keys import KEYS, SECTIONS, unknown_key, value_of
from baton.errors import ConfigError

logger = logging.getLogger(__name__)

# Where one Baton key serves both roles, the first wins.
_ROLES = {"generation_servers": "decode", "context_servers": "prefill"}
_CONDITIONAL = "conditional_disagg_config"
_LOCAL_LIMIT = "max_local_prefill_length"
_SECTIONS = [*_ROLES, _CONDITIONAL]
_CLUSTER_KEYS = {
    "hostname": "router.host",
    "port": "router.port",
    "bounded_replay_on_generation": "model.replay_on_generation",
}
_SERVER_KEYS = {
    "model": "model.name",
    "dtype": "model.dtype",
    "max_seq_len": "model.max_length",
    "kv_cache_config.tokens_per_block": "model.block_tokens",
    "num_instances": "{role}.workers",
    "tensor_parallel_size": "{role}.tp",
    "enable_attention_dp": "{role}.attention_dp",
    "max_batch_size": "{role}.max_running",
    "max_num_tokens": "{role}.step_tokens",
    "kv_cache_config.max_tokens": "{role}.cache_tokens",
    "disable_overlap_scheduler": "{role}.overlap",
    "cuda_graph_config": "{role}.cuda_graphs",
}
_EXPERT_KEYS = ("moe_expert_parallel_size", "moe_tensor_parallel_size")
_NESTED = ("kv_cache_config", "cache_transceiver_config", "router")
# Values that ask for what Baton does anyway.
_ALREADY_SO = {
    "pipeline_parallel_size": "1",
    "context_parallel_size": "1",
    "enable_chunked_prefill": "true",
    "kv_cache_config.enable_block_reuse": "true",
    "cache_transceiver_config.backend": "nixl",
    "router.type": "kv_cache_aware",
    "schedule_style": "context_first",
}


def recognises(document: dict[str, Entry]) -> bool:
    return any(name in document for name in _SECTIONS)


def translate(path: Path, document: dict[str, Entry]) -> dict[str, Any]:
    """Baton's keys and their values. Logs one warning for all that has no meaning here."""
    for name, entry in document.items():
        if name not in _SECTIONS and difflib.get_close_matches(name, _SECTIONS, cutoff=0.9):
            raise unknown_key(entry, name, _SECTIONS)
        if name in SECTIONS and name not in _NESTED and isinstance(entry.value, dict):
            raise ConfigError(f"{entry.where}: a TensorRT-LLM file cannot hold Baton's section {name}; use --set")
    top = _flatten({name: entry for name, entry in document.items() if name not in _SECTIONS})
    values = {key: value_of(key, top.pop(name), name) for name, key in _CLUSTER_KEYS.items() if name in top}
    unused = _without_meaning("", top)
    for section, role in _ROLES.items():
        own = _flatten(document[section].children(section)) if section in document else {}
        unused += _without_meaning(f"{section}.", own)
        for name in _EXPERT_KEYS:
            if name in top and name in own and top[name].value != own[name].value:
                raise ConfigError(f"{own[name].where}: {section}.{name} differs from the top-level {name}")
        for name, template in _SERVER_KEYS.items():
            key = template.format(role=role)
            given = [_server_value(name, key, keys[name]) for keys in (top, own) if name in keys]
            if given and given[0] != given[-1]:
                raise ConfigError(f"{own[name].where}: {section}.{name} differs from the top-level {name}")
            if given and values.setdefault(key, given[0]) != given[0]:
                if name == "model":
                    raise ConfigError(f"{own[name].where}: context and generation servers must have the same model")
                unused.append(f"{section}.{name}")
        values[f"{role}.ep"] = _expert_groups(role, top | own, values.get(f"{role}.tp", 1))
        _check_urls(section, own.get("urls"), values.get(f"{role}.workers", 1))
    values |= _policy(document.get(_CONDITIONAL), values)
    if unused:
        logger.warning("%s is a TensorRT-LLM file. These keys have no effect here: %s", path, ", ".join(unused))
    return values


def _flatten(keys: dict[str, Entry]) -> dict[str, Entry]:
    flat: dict[str, Entry] = {}
    for name, entry in keys.items():
        if name in _NESTED:
            flat |= {f"{name}.{inner}": child for inner, child in entry.children(name).items()}
        else:
            flat[name] = entry
            if name == "cuda_graph_config":  # only its presence matters; its options are ignored
                flat |= {f"{name}.{inner}": child for inner, child in entry.children(name).items()}
    return flat


def _server_value(name: str, key: str, entry: Entry) -> Any:
    if name == "cuda_graph_config":
        return entry.value is not None
    if name == "disable_overlap_scheduler":
        return KEYS[key].default if entry.value is None else not value_of(key, entry, name)
    return value_of(key, entry, name)


def _expert_groups(role: str, keys: dict[str, Entry], ranks: int) -> int:
    """Either size implies the other, and -1 leaves one open. With neither, every rank has a slice of every expert."""
    given = {name: keys[name] for name in _EXPERT_KEYS if name in keys and keys[name].value not in (None, "-1")}
    sizes = {name: int(value_of(f"{role}.ep", entry, name)) for name, entry in given.items()}
    groups = sizes.get(_EXPERT_KEYS[0], max(1, ranks // sizes.get(_EXPERT_KEYS[1], ranks)))
    if groups * sizes.get(_EXPERT_KEYS[1], ranks // groups) != ranks:
        spelt = " and ".join(f"{name} {size}" for name, size in sizes.items())
        where = next(iter(given.values())).where
        raise ConfigError(f"{where}: the {ranks} ranks of tensor_parallel_size cannot be divided by {spelt}")
    return groups


def _without_meaning(prefix: str, keys: dict[str, Entry]) -> list[str]:
    names, known = [], {*_SERVER_KEYS, *_EXPERT_KEYS}
    for name, entry in keys.items():
        is_already_so = isinstance(entry.value, str) and entry.value.lower() == _ALREADY_SO.get(name)
        if name not in known and not is_already_so:
            near = difflib.get_close_matches(name, {*known, *_CLUSTER_KEYS} - {name}, n=1, cutoff=0.9)
            names.append(prefix + name + (f" ({entry.where}: did you mean {near[0]}?)" if near else ""))
    return names


def _check_urls(section: str, urls: Entry | None, instances: int) -> None:
    if urls and isinstance(urls.value, list) and len(urls.value) not in (0, instances):
        raise ConfigError(f"{urls.where}: {section} has {len(urls.value)} urls, but num_instances is {instances}")


def _policy(conditional: Entry | None, values: dict[str, Any]) -> dict[str, Any]:
    keys = conditional.children(_CONDITIONAL) if conditional else {}
    for name, entry in keys.items():
        if name != _LOCAL_LIMIT:
            raise unknown_key(entry, name, [_LOCAL_LIMIT])
    if not keys:
        return {"policy.type": "always_local" if values.get("prefill.workers") == 0 else "always_remote"}
    key, limit = "policy.max_local_prefill_tokens", keys[_LOCAL_LIMIT]
    return {
        "policy.type": "threshold",
        key: value_of(key, limit, _LOCAL_LIMIT) if limit.value else 0,
        "policy.remote_without_match": not values.get("model.replay_on_generation"),
    }
