"""Whatever becomes of an offer on its way, the reply is right."""

import random

import msgspec
import pytest

from baton import messages as m
from baton.sampling import Sampling
from tests.support.dense_checkpoints import write_dense
from tests.support.families import EXACT
from tests.support.in_process import reply, start_cluster

NUMBERS = [-1, 0, 1, 2, 7, 256, 16384, 32768, 2**31, 2**62, -(2**63)]


def mutate(offer, chance):
    """Any field but the transfer id, without which it is merely an offer that never came."""
    indices = offer.blocks["history"]
    blocks = [
        {},
        {"": indices},
        *({"history": each} for each in ([], indices[::-1], indices[1:], indices * 2, indices * 999)),
    ]
    blocks.append({"history": [index + chance.choice(NUMBERS[:5]) for index in indices]})
    changes = {
        "blocks": chance.choice(blocks),
        "checksums": chance.choice([[], offer.checksums * 2, [chance.choice(NUMBERS)]]),
        "offset": chance.choice(NUMBERS),
        "last": not offer.last,
        "first_token": chance.choice([None, m.Sample([]), m.Sample([5]), m.Sample([5, 6])]),
    }
    field = chance.choice(list(changes))
    return msgspec.structs.replace(offer, **{field: changes[field]})


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.thorough)])
def test_a_mangled_offer_never_gives_a_wrong_token(seed, tmp_path):
    chance, sampling = random.Random(seed), Sampling(max_tokens=3, top_logprobs=0)
    settings = [f"model.name={write_dense(tmp_path, 'llama')}", *EXACT, "policy.type=always_remote"]
    prompt = chance.choices(range(3, 500), k=120)
    with start_cluster(*settings, "transfer.parcel_kib=16") as cluster:
        (expected,) = cluster.generate([prompt], sampling)
        reasons = set()
        for trial in range(120):
            part = chance.randrange(4)
            cluster.tamper = lambda it, part=part: (
                mutate(it, chance) if isinstance(it, m.Offer) and it.part == part else it
            )
            request = cluster.submit(prompt, sampling, salt=str(trial))
            cluster.run_until(lambda request=request: request.finish_reason)
            assert reply(request) == reply(expected)
            assert request.unread.logprobs[-1].chosen == pytest.approx(expected.unread.logprobs[-1].chosen, abs=1e-5)
            reasons.add(request.served.reason)
        cluster.assert_nothing_held()
    assert reasons >= {"bad_offer", "checksum_mismatch"}
