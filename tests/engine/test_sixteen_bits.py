"""A GPU computes in bfloat16 by default, where a cache's fields have other sizes than in the CPU's float32."""

import pytest

from baton.config.schema import PolicyConfig
from baton.sampling import Sampling
from tests.support.families import FAMILIES
from tests.support.in_process import reply, start_cluster


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_hands_off_in_bfloat16(family, tmp_path):
    write, settings = FAMILIES[family]
    # The same steps by both routes, since a CPU's sums depend on their sizes. Packed rows need wider models.
    settings = [*settings, "model.dtype=bfloat16", "model.kv_cache=unrounded", "speculation.shorten=false"]
    requests = []
    with start_cluster(f"model.name={write(tmp_path)}", *settings, "decode.overlap=false") as cluster:
        for route in ("remote", "local"):
            cluster.router.set_policy(PolicyConfig(type=f"always_{route}"))
            requests.append(cluster.submit(range(10, 47), Sampling(max_tokens=3, top_logprobs=1), salt=route))
            cluster.run_until(lambda: "ended" in requests[-1].times)
        assert {each.rounds_state for each in cluster.router.workers()} == {family in ("qwen3.5-moe", "glm-5-next")}
    remote, local = requests
    assert remote.served.route == "remote" and remote.served.transferred_bytes
    assert (reply(remote), remote.unread.logprobs) == (reply(local), local.unread.logprobs)
