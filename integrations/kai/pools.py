"""KAI's node pools. A label puts a node, a queue or a group in one, and those without it are in the default pool.

KAI runs a scheduler for each pool, which sees nothing of the others.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from moorage.core.api import NodeTerm, Pool, Requirement
from moorage.integrations.kai.keys import NODE_POOL, ours

DEFAULT = "default"


def pool_in(labels: Mapping[str, str]) -> str:
    return labels.get(NODE_POOL) or DEFAULT


def declared(names: Iterable[str]) -> Iterator[Pool]:
    for name in sorted(names):
        if name == DEFAULT:
            yield Pool(name=ours(name), without=(NODE_POOL,))
        else:
            yield Pool(name=ours(name), labels={NODE_POOL: name})


@lru_cache(maxsize=256)
def nodes_of(name: str) -> tuple[NodeTerm, ...]:
    within = Requirement(NODE_POOL, "DoesNotExist") if name == DEFAULT else Requirement(NODE_POOL, "In", (name,))
    return (NodeTerm((within,)),)
