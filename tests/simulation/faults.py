"""Faults that last a while, and so overlap. Each is given the world and its length in seconds."""

from functools import partial

from baton import messages as m

# Each strikes a single message, read or request, with up to this chance.
CHANCES = {
    "cancellation": 0.15,
    "damaged parcel": 0.05,
    "damaged offer": 0.05,
    "failed read": 0.02,
    "lost cache events": 0.1,
    "drain under a stream": 0.02,
}


def kill_worker(world, seconds):
    if world.workers:
        world.kill(world.any_worker(), seconds)


def kill_router(world, seconds):
    if world.routers:
        world.kill(world.random.choice(world.routers), seconds)


def freeze(world, seconds):
    if nodes := world.nodes():
        node = world.random.choice(nodes)
        node.frozen_until = max(node.frozen_until, world.timeline.now + seconds)
        _time_out(world, world.connections_of(node), seconds)


def delay_messages(world, seconds):
    """One way, on one connection."""
    if world.connections:
        connection = world.random.choice(world.connections)
        world.random.choice((connection.up, connection.down)).stalled_until = world.timeline.now + seconds
        _time_out(world, [connection], seconds)


def lose_messages(world, seconds):
    if world.connections:
        connection = world.random.choice(world.connections)
        connection.up.stalled_until = connection.down.stalled_until = world.timeline.now + seconds / 10
        world.timeline.at(world.timeline.now + seconds / 20, connection.cut)


def partition(world, seconds):
    """Some nodes cannot reach the others."""
    inside, until = [node for node in world.nodes() if world.random.random() < 0.5], world.timeline.now + seconds
    crossing = [each for each in world.connections if (each.router in inside) != (each.process in inside)]
    for connection in crossing:
        connection.up.stalled_until = connection.down.stalled_until = until
    _time_out(world, crossing, seconds)


def hang_reads(world, seconds):
    if world.workers:
        world.any_worker().transport.blocked_until = world.timeline.now + seconds


def fill_pool(world, seconds):
    if world.workers:
        node = world.any_worker()
        pool = world.random.choice(list(node.worker.cache.pools.values()))
        taken = [pool.allocate() for _ in range(max(0, pool.available - world.random.randrange(8)))]
        node.on_device(world.timeline.now + seconds, lambda: [pool.unpin(block) for block in taken])


def drain(world, seconds):
    if world.workers:
        world.any_worker().drain(seconds)


def exchange_role(world, seconds):
    """Twice for one worker, by any routers."""

    def order(router):
        for member in [each for each in router.core.members.by_link.values() if each.id == node.id]:
            if not router.core.admin.objection([member]):
                router.core.admin.order_role([member], "prefill" if member.role == "decode" else "decode", "a test")

    if world.workers and world.routers:
        node = world.any_worker()
        for delay, router in zip((0, seconds), world.random.choices(world.routers, k=2), strict=True):
            world.after(delay, router, partial(order, router))


def flush(world, seconds):
    if world.connections:
        world.random.choice(world.connections).send_down(m.Flush(next(world.serial)))


def damage_tiers(world, seconds):
    if world.workers:
        world.any_worker().storage.damage()


def hang_disk(world, seconds):
    if world.workers:
        world.any_worker().storage.hung_until = world.timeline.now + seconds


def fill_disk(world, seconds):
    for node in world.workers.values():
        node.storage.full_until = world.timeline.now + seconds


def _time_out(world, connections, seconds):
    if seconds > (timeout_s := world.config.transfer.timeout_s):
        for connection in connections:
            world.timeline.at(world.timeline.now + timeout_s, connection.cut)


FAULTS = (
    *(kill_worker, kill_router, freeze, delay_messages, lose_messages),
    *(partition, hang_reads, fill_pool, drain, exchange_role),
    *(flush, damage_tiers, hang_disk, fill_disk),
)
