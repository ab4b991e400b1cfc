"""The chronicles that have lately been asked for, each of which need only read what is new."""

from collections import OrderedDict
from collections.abc import Iterator

from moorage.adapters.query_worker.state_history import Archive, Reading
from moorage.core.events import Evict
from moorage.core.insight.answers import Eviction, Ref
from moorage.core.insight.context import PacedPlanner, QueryContext
from moorage.core.insight.history.chronicle import Chronicle
from moorage.core.insight.history.evictions import eviction_of
from moorage.core.insight.targets import Target, kinds_meant, object_kind, words_for
from moorage.core.policy import Policy
from moorage.core.replay import Until
from moorage.core.visibility import Visibility

_MOST_CHRONICLES = 64
_EVICT_PREFIX = '{"type":"Evict"'
# A pod that replaces an evicted one is younger than the eviction, by its grace period and its owner's backoff.
_REPLACED_WITHIN_SECONDS = 3600.0


class Annals:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._chronicles: OrderedDict[tuple[object, ...], Chronicle] = OrderedDict()
        # By namespace, when a pod was last evicted there; and how far the log has been searched for that.
        self._evicted: dict[str, float] = {}
        self._searched = 0
        self._told: dict[tuple[int, str, Visibility], Eviction] = {}

    def chronicle(self, asked: Ref, target: Target | None, policy: Policy, since: float = 0.0) -> Reading[Chronicle]:
        """Of a job with an object, it begins with that object, and not with an earlier one of its name."""
        kinds = [target.ref.kind] if target else kinds_meant(asked.kind, policy)
        words = frozenset(map(str.lower, kinds)) or frozenset(words_for(asked.kind))
        sources = {kind.id for name in kinds if (kind := object_kind(name, policy))}
        after = self._archive.seq_before(target.source.created if target and target.source else since)
        key = (asked.namespace, asked.name, words, after)
        chronicle = self._chronicles.pop(key, None) or Chronicle(target.ref if target else asked, words, sources, after)
        self._chronicles[key] = chronicle
        if len(self._chronicles) > _MOST_CHRONICLES:
            self._chronicles.popitem(last=False)
        yield from chronicle.catch_up(self._archive, (member.pod.key for member in target.members) if target else ())
        return chronicle

    def if_ever_evicted(self, target: Target, policy: Policy) -> Reading[Chronicle | None]:
        """Spare the search where nothing in its namespace has been evicted in its lifetime."""
        yield from self._note_evictions()
        since = target.created - _REPLACED_WITHIN_SECONDS
        if self._evicted.get(target.ref.namespace, since) <= since:
            return None
        return (yield from self.chronicle(target.ref, target, policy, since))

    def last_eviction(self, chronicle: Chronicle | None, context: QueryContext) -> Reading[Eviction | None]:
        kept = range(self._archive.beginning[0] + 1, context.state.seq + 1) if chronicle else ()
        earlier = [each for each in (chronicle.evictions if chronicle else ()) if each[0].seq in kept]
        if not earlier:
            return None
        record, struck = earlier[-1]
        if (key := (record.seq, struck[0], context.visibility)) not in self._told:
            state, policy = yield from self._archive.past(Until(seq=record.seq - 1))
            self._told = {} if len(self._told) >= _MOST_CHRONICLES else self._told
            self._told[key] = eviction_of(
                record, struck, QueryContext(state, record.time, PacedPlanner(policy), key[2])
            )
        return self._told[key]

    def _note_evictions(self) -> Iterator[None]:
        for after, last in self._archive.stretches(self._searched):
            for record in self._archive.search([_EVICT_PREFIX], after, last):
                for victim in record.event.victims if isinstance(record.event, Evict) else ():
                    namespace = victim.pod.partition("/")[0]
                    self._evicted[namespace] = max(record.time, self._evicted.get(namespace, record.time))
            self._searched = max(self._searched, last)
            yield
