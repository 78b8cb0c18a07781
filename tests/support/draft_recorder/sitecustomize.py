"""On a cluster's PYTHONPATH, makes decode workers save the draft logits that no client can see, in $DRAFT_LOGITS."""

import os
import sys

if "decode" in sys.orig_argv:
    import torch

    from baton.engine.sampling.sampler import Sampler

    def recording_chooser(sampler, anchors, chooser=Sampler.chooser):
        choose = chooser(sampler, anchors)

        def record(logits, depth):
            for position, own in zip(anchors.positions.tolist(), logits, strict=True):
                torch.save(own.clone(), f"{os.environ['DRAFT_LOGITS']}/{position}-{depth}")
            return choose(logits, depth)

        return record

    Sampler.chooser = recording_chooser
