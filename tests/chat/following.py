"""A scripted model that follows a grammar, by a worker's own masks."""

from concurrent.futures import Future

import numpy as np

from baton.cache.spec import CacheSpec
from baton.chat.grammar import compile_grammar, grammar_tokenizer
from baton.engine.sampling.masks import Constrained, Masker
from baton.engine.scheduler.sequence import Sequence
from baton.messages import Job
from tests.chat.folders import CASE_VOCAB


def follow(text, sampling, output, vocab_size=CASE_VOCAB):
    """The tokens of `output` and the end token, except where the grammar overrules them.

    An overruled model writes whichever allowed token is likeliest to close what is open, until its script fits again.
    """
    eos = min(text.eos_token_ids)
    script = text.tokenizer.encode(output, add_special_tokens=False)
    if not sampling.grammar:
        return [*script, eos]
    closers = [text.tokenizer.encode(piece)[0] for piece in ("</think>", '"', "}", "]", "/", "<", "\n", "1", "a")]
    masker, sequence = Masker(1, vocab_size, 1), Sequence(CacheSpec(16, ()), 0, Job([], 0, sampling))
    sequence.grammar, tokens = Future(), sequence.tokens
    sequence.grammar.set_result(compile_grammar(grammar_tokenizer(text, vocab_size), sampling.grammar))
    while not tokens or tokens[-1] not in text.eos_token_ids:
        masks = masker.compute([Constrained(sequence, 0, [])])
        assert not masks.errors and len(tokens) < len(output) + 2000, masks.errors
        mask = np.unpackbits(masks.bits.view(np.uint8), bitorder="little")
        if script and mask[script[0]]:
            tokens.append(script.pop(0))
        else:
            tokens.append(next(token for token in (eos, *closers, *range(vocab_size)) if mask[token]))
    return tokens
