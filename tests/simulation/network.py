"""The two networks: connections between routers and workers, and reads between workers."""

from collections import deque
from concurrent.futures import Future

from baton import messages as m
from baton.job_repeats import JobRepeats


class Pipe:
    """One direction of a connection. As in TCP, frames keep their order, and are lost only with the connection."""

    def __init__(self, world, receiver, deliver):
        self.stalled_until = 0.0
        self._world, self._receiver, self._deliver = world, receiver, deliver
        self._frames = deque()

    def send(self, frame):
        world = self._world
        self._frames.append(frame)
        if len(self._frames) == 1:
            world.timeline.at(world.timeline.now + world.random.expovariate(1 / 0.0005), self._arrive)

    def _arrive(self):
        timeline = self._world.timeline
        if (due := max(self.stalled_until, self._receiver.frozen_until)) > timeline.now:
            timeline.at(due, self._arrive)
            return
        frames, self._frames = self._frames, deque()
        for frame in frames:
            self._deliver(frame)


class Connection:
    def __init__(self, world, router, process):
        self.router, self.process, self.is_cut = router, process, False
        self.link = b"%d" % next(world.serial)
        self.up, self.down = Pipe(world, router, self._to_router), Pipe(world, process, self._to_worker)
        self._world = world
        self._omitted, self._restored = JobRepeats(), JobRepeats()
        router.connections[self.link] = self
        process.routers.connect(self.send_up)

    def send_up(self, batch):
        self.up.send(m.encode(batch))

    def send_down(self, message):
        if isinstance(message, m.Offer) and self._world.happens("damaged offer"):
            message.blocks = {name: indices[::-1] for name, indices in message.blocks.items()}
            if message.first_token:
                message.first_token.tokens[0] ^= 1
        self.down.send(m.encode([self._omitted.omit(message)]))

    def cut(self):
        """Frames on their way are lost, and each end notices in its own time."""
        if not self.is_cut:
            self.is_cut, world = True, self._world
            world.connections.remove(self)
            world.after(world.random.expovariate(1 / 0.03), self.router, lambda: self.router.lose(self.link))
            world.after(world.random.expovariate(1 / 0.03), self.process, lambda: self.process.lose(self))

    def _to_router(self, frame):
        for message in () if self.is_cut else m.decode_to_router(frame):
            self.router.losses += isinstance(message, m.Register) and self._replaces_a_member(message)
            may_move = isinstance(message, m.Tokens) and len(self.router.core.members.serving("decode")) > 1
            if may_move and self._world.happens("drain under a stream"):
                self.process.drain(0.3)
            if not (isinstance(message, m.CacheEvents) and self._world.happens("lost cache events")):
                self.router.core.on_message(self.link, message)

    def _replaces_a_member(self, registration):
        return any(each.id == registration.identity.id for each in self.router.core.members.by_link.values())

    def _to_worker(self, frame):
        if not self.is_cut:
            self.process.receive(self.send_up, [self._restored.restore(each) for each in m.decode_to_worker(frame)])


class Transport:
    """A read takes what the peer's slot holds when it ends. It cannot be cancelled, however late that is."""

    def __init__(self, world, process, slot_bytes):
        self.endpoint = m.Endpoint(b"", 0, slot_bytes, None)
        self.blocked_until = 0.0
        self._world, self._process = world, process
        self._peers = set()

    def add_peer(self, peer, endpoint):
        self._peers.add(peer)

    def remove_peer(self, peer):
        self._peers.discard(peer)

    def reset(self, peer):
        pass

    def measure(self, peer, local_offset, size):
        return self.read(peer, 0, local_offset, size)

    def read(self, peer, remote_offset, local_offset, size, blocks=None):
        world, future = self._world, Future()
        source = world.workers.get(peer) if peer in self._peers else None

        def end():
            if not source or not source.is_alive or world.happens("failed read"):
                future.set_exception(OSError("the peer cannot be read"))
            elif (due := max(source.frozen_until, self.blocked_until)) > world.timeline.now:
                self._process.on_device(due, end)
            else:
                rows = list(source.slots.contents.get(remote_offset, []))
                if rows and world.happens("damaged parcel"):
                    rows[world.random.randrange(len(rows))] ^= 1
                self._process.slots.contents[local_offset] = rows
                future.set_result(0.001)

        self._process.on_device(world.timeline.now + world.random.expovariate(1 / 0.002), end)
        return future
