"""A scripted model that follows a grammar, as a worker does."""

from baton.chat.grammar import compile_grammar, grammar_tokenizer
from tests.chat.folders import CASE_VOCAB


def follow(text, grammar, output, vocab_size=CASE_VOCAB):
    """The tokens of `output` and the end token, except where `grammar` overrules them.

    An overruled model writes whichever allowed token is likeliest to close what is open, until its script fits again.
    """
    eos = min(text.eos_token_ids)
    script = text.tokenizer.encode(output, add_special_tokens=False)
    if not grammar:
        return [*script, eos]
    closers = [text.tokenizer.encode(piece)[0] for piece in ("</think>", '"', "}", "]", "/", "<", "\n", "1", "a")]
    matcher, tokens = compile_grammar(grammar_tokenizer(text, vocab_size), grammar), []
    while not tokens or tokens[-1] not in text.eos_token_ids:
        mask = matcher.compute_logit_bias()
        assert not matcher.is_error() and len(tokens) < len(output) + 2000, matcher.get_error()
        if script and mask[script[0]]:
            tokens.append(script.pop(0))
        else:
            tokens.append(next(token for token in (eos, *closers, *range(vocab_size)) if mask[token]))
        matcher.consume_token(tokens[-1])
    return tokens
