"""On the path of served workers, this makes steps finish late, so that the next is planned on top as on a GPU."""

import sys

if {"prefill", "decode"} & set(sys.orig_argv):
    from baton.engine.sampling.sampler import PendingStep

    advance = PendingStep.advance

    def advance_late(step):
        was_asked, step.was_asked = hasattr(step, "was_asked"), True
        return advance(step) and was_asked

    PendingStep.advance = advance_late
