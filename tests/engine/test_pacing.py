from baton.cache.manager import CacheManager
from baton.cache.spec import CacheSpec, Field, Group
from baton.engine.scheduler.plan import Outcome
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence
from baton.messages import Bypass, Job
from baton.sampling import Sample, Sampling


def test_paced_chunks_fill_a_graph_and_a_stream_that_joins_during_one_gets_a_plain_step():
    spec = CacheSpec(16, (Group("kv", "history", (Field("kv", (1,), "float32"),)),))
    scheduler = Scheduler(CacheManager(spec, {"kv": 99}), 4, 512, 512, graph_tokens=(32, 64, 128))
    joining, paced = (Sequence(spec, n, Job([n] * 200, 200, Sampling(max_tokens=9))) for n in (1, 2))
    joining.bypass, paced.chunk_tokens = Bypass(0), 100
    scheduler.add(joining)
    scheduler.add(paced)
    sizes = []
    for step in range(3):
        plan = scheduler.plan()
        if step == 0:
            scheduler.finish_receiving(joining, Sample([7]))
        scheduler.commit(plan, Outcome([Sample([7]) for chunk in plan.chunks if chunk.samples], []))
        sizes.append([len(chunk.tokens) for chunk in plan.chunks])
    assert sizes == [[64], [1], [1, 63]]
