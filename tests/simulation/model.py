"""A model whose token is a hash of every cached row that was read for it, so that any wrong block shows."""

from baton.cache.spec import CacheSpec, Field, Group

BLOCK = 4
VOCAB = 1 << 30
STOP_TOKENS = (0,)
_ROW = (Field("row", (64,), "int32"),)
_HISTORY = Group("history", "history", _ROW)
SPECS = [
    CacheSpec(BLOCK, (_HISTORY,)),
    CacheSpec(BLOCK, (_HISTORY, Group("state", "window", _ROW, lookback=1))),
    CacheSpec(
        BLOCK,
        (_HISTORY, Group("window", "window", _ROW, lookback=5), Group("tail", "window", _ROW, 3, private=True)),
        replay_tail=4,
    ),
]


def run(spec, rows, tokens, start, floor, salt):
    """Extend `rows`, a list for each group, by these tokens. History that is there already is read, not computed."""
    history, *windows = rows
    for position in range(len(history), start + len(tokens)):
        history.append(hash((history[-1] if history else salt, tokens[position - start])))
    for group, window in zip(spec.groups[1:], windows, strict=True):
        first = floor if group.private else 0
        for position in range(start, start + len(tokens)):
            oldest = position - group.lookback
            window.append(hash((history[position], window[oldest] if oldest >= first else 0)))


def next_token(spec, rows, floor, seed):
    read = [seed, *rows[0]]
    for group, window in zip(spec.groups[1:], rows[1:], strict=True):
        read += window[max(len(window) - group.lookback, floor if group.private else 0) :]
    token = hash(tuple(read)) % VOCAB
    return token if token % 16 else STOP_TOKENS[0]


def right_reply(spec, generation):
    """With no cache, no blocks and no steps."""
    sampling, tokens, reply = generation.sampling, generation.prompt, []
    floor = spec.replay_floor(len(tokens))
    rows = [[] for _ in spec.groups]
    while len(reply) < sampling.max_tokens and reply[-1:] != list(STOP_TOKENS):
        run(spec, rows, tokens, len(rows[0]), floor, len(generation.cache_salt))
        tokens = [next_token(spec, rows, floor, sampling.seed)]
        reply += tokens
    return reply
