"""Pods that a plugin keeps in the cluster for its own ends, outside any decision."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, Protocol

from moorage.core.framework.preparation import Site
from moorage.core.framework.view import View
from moorage.core.model.meta import Manifest
from moorage.core.model.pod import Pod
from moorage.core.model.queue import Amounts
from moorage.core.model.selectors import Selector


class UnschedulablePod(NamedTuple):
    """One of our pods that lacks only a node.

    Attributes:
        unit: A key that it has in common with the pods that can only start together with it.
        pool: The scalable pool that it waits for, if any.
        charged: What it counts for in its queue's usage already, through that pool or its job's admission.
    """

    pod: Pod
    queue: str
    unit: str
    pool: str
    charged: Amounts


class KeeperSite(Site, Protocol):
    """What a `PodKeeper` sees."""

    @property
    def node_selector(self) -> Selector:
        """Selects the nodes that this controller schedules on."""

    def followed(self) -> list[Pod]:
        """List the unfinished pods that the keeper follows, in key order."""

    def is_bound(self, pod: Pod) -> bool:
        """Say whether the API server has the pod on a node. One whose bind is only decided is not."""

    def queue_of(self, pod: Pod) -> str | None:
        """Return None for another scheduler's or shard's pod."""

    def unschedulable(self) -> list[UnschedulablePod]:
        """List our pods that wait with the reason `Unschedulable`, oldest first. It visits all that wait."""

    def view(self) -> View | None:
        """Return the planner's view, or None while that is far behind. The keeper is then asked again."""


class NewPod(NamedTuple):
    """A pod to create.

    With `unschedulable`, it gets that message and the reason `Unschedulable`, which is what autoscalers look for. Give
    such a pod a scheduler name that nobody serves, and name it for as long as it is wanted.
    """

    manifest: Manifest
    unschedulable: str = ""


@dataclass(frozen=True)
class PodKeeper:
    """Creates and deletes pods of a plugin's own. It is asked at most twice a second, once the state has changed.

    Attributes:
        reconcile: Gives a `NewPod` for each pod that is missing, and each `Pod` that is to be deleted. Deletions go
            first. `moorage release` makes those too, with no pod waiting.
        follows: Picks the pods that it goes by. It is not asked while there are none.
    """

    reconcile: Callable[[KeeperSite], Iterable[NewPod | Pod]]
    _: KW_ONLY
    follows: Callable[[Pod], object]
