"""Which workers share each tier, and which one of them keeps this router's index of it."""

from baton import messages as m
from baton.router.index import PrefixIndex
from baton.router.members import Member
from baton.router.transfers import Send


class TierReaders:
    def __init__(self, index: PrefixIndex, send: Send) -> None:
        self._index = index
        self._send = send
        self._readers: dict[str, list[Member]] = {}  # by store; the first reports

    def on_status(self, member: Member) -> None:
        for tier in member.status.tiers.values():
            if tier.store and member not in self._readers.get(tier.store, ()):
                self._share(tier.store, [*self._readers.get(tier.store, ()), member])

    def on_events(self, member: Member, events: m.TierEvents) -> None:
        if self._readers.get(events.store, [])[:1] == [member]:  # the others' are for other routers
            self._index.apply_to_tier(events)

    def remove(self, member: Member) -> None:
        for store, readers in list(self._readers.items()):
            if member in readers:
                self._share(store, [each for each in readers if each is not member])

    def _share(self, store: str, readers: list[Member]) -> None:
        if self._readers.pop(store, [])[:1] != readers[:1]:
            self._index.share_tier(store, [])  # what the last reporter had yet to say is lost, so start again
            if readers:
                self._send(readers[0].link, m.ReportTier(store))
        if readers:
            self._readers[store] = readers
            self._index.share_tier(store, [each.id for each in readers])
