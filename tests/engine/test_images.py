"""V4.1's image goldens through the engine."""

import pytest
import torch
from msgspec.structs import replace

from baton.sampling import Sampling
from tests.models.test_deepseek_v41_images import images_of
from tests.support.families import EXACT
from tests.support.in_process import reply, start_cluster
from tests.support.v41_tiny import CASES, GOLDEN, TINY


@pytest.mark.parametrize("policy", [pytest.param("always_local", marks=pytest.mark.thorough), "always_remote"])
def test_chunks_hits_and_hand_offs_give_the_goldens_and_other_pixels_share_nothing(policy):
    case, sampling = CASES["two_images"], Sampling(max_tokens=8, top_logprobs=0)
    first, second = (replace(image, digest=bytes([n])) for n, image in enumerate(images_of("two_images")))
    inverted = replace(second, pixels=bytes(255 - byte for byte in second.pixels), digest=b"inverted")
    settings = [f"model.name={TINY}", *EXACT, "model.decoder_replay=false", "model.block_tokens=8"]
    requests = []
    with start_cluster(
        *settings, f"policy.type={policy}", "prefill.step_tokens=11", "decode.step_tokens=11"
    ) as cluster:
        for images in ((first, second), (first, second), (first, inverted)):
            requests.append(cluster.submit(case["prompt_ids"], sampling, images=images))
            cluster.run_until(lambda: requests[-1].finish_reason)
        cluster.assert_nothing_held()
    cold, warm, other = requests
    expected = GOLDEN["two_images/exact/step_logits"][:8].log_softmax(-1).max(-1)
    for request in (cold, warm):
        assert reply(request) == expected.indices.tolist()
        assert (torch.tensor([each.chosen for each in request.unread.logprobs]) - expected.values).abs().max() <= 1e-4
    assert other.cached_tokens <= second.start < warm.cached_tokens
    assert abs(other.unread.logprobs[0].chosen - cold.unread.logprobs[0].chosen) > 1e-3
