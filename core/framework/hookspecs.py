"""Every hook. Each is called once, at start-up, and contributes objects; none is called per pod or node.

A hook may leave out `settings`, which is an instance of the plugin's own `About.settings`, or None if it has none.
"""

from collections.abc import Iterable
from typing import Any, Protocol

import pluggy

from moorage.core.framework.eviction import Budget, Shield, Tactic
from moorage.core.framework.exports import MetricSource, Subresource
from moorage.core.framework.jobs import JobKind, JobProjector, PodJobKind, Translator
from moorage.core.framework.plugin import About, Field, StateSlice, Subscriber
from moorage.core.framework.pod_keeping import PodKeeper
from moorage.core.framework.preparation import Preparer
from moorage.core.framework.queueing import QueueForest, QueueSource, Sharing, Voter
from moorage.core.framework.rules import Allotter, ArrayFilter, ArrayScorer, Filter, Precheck, Scorer
from moorage.core.framework.systems import BookingSource, NodeLabeller, System
from moorage.core.framework.tenants import TenantSource
from moorage.core.framework.view import Projector
from moorage.core.framework.webhooks import Webhook
from moorage.core.framework.workloads import Annotator, Grouper, GroupReader, Order
from moorage.core.model.gpus import DeviceType
from moorage.core.model.objects import Kind

PROJECT = "moorage"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


class Hooks(Protocol):
    """The pluggy specifications of the hooks that a plugin may implement."""

    @hookspec
    def moorage_about(self) -> About:
        """Give the plugin's settings type, its rank, and whether it runs unless the config file says otherwise."""

    @hookspec
    def moorage_kinds(self, settings: Any) -> Iterable[Kind[Any]]:
        """Ask for more kinds to be watched, logged and shown in the view.

        A kind whose CRD is absent has no objects until the CRD appears. Secrets are refused.
        """

    @hookspec
    def moorage_devices(self, settings: Any) -> Iterable[DeviceType]:
        """Describe more vendors' devices, so that their partitions count in quota as whole ones."""

    @hookspec
    def moorage_fields(self, settings: Any) -> Iterable[Field]:
        """Ask for more fields of a watched kind. A path that would take in env values or commands is refused."""

    @hookspec
    def moorage_slices(self, settings: Any) -> Iterable[StateSlice[Any]]:
        """Own state that is folded from the log and saved in snapshots. It starts afresh if the log is lost."""

    @hookspec
    def moorage_groupers(self, settings: Any) -> Iterable[Grouper | GroupReader]:
        """Gather pods into workloads. The first answer counts; a pod with none is a workload of its own."""

    @hookspec
    def moorage_annotators(self, settings: Any) -> Iterable[Annotator]:
        """Fill in a membership, whichever grouper gave it. Each is given the result of the one before."""

    @hookspec
    def moorage_jobs(self, settings: Any) -> Iterable[JobKind | PodJobKind]:
        """Give kinds of job. Their objects are watched, and their pods are one workload unless a grouper has them."""

    @hookspec
    def moorage_translators(self, settings: Any) -> Iterable[Translator]:
        """Set a job's terms, such as its priority or the queue that must admit it. Each is given those so far."""

    @hookspec
    def moorage_systems(self, settings: Any) -> Iterable[System | BookingSource | NodeLabeller]:
        """Take another scheduler's place: its name and its pods, its groups that wait to be enqueued, its topology."""

    @hookspec
    def moorage_orders(self, settings: Any) -> Iterable[Order]:
        """Order the workloads of one queue: the first key that differs decides, then age, then name.

        A partly bound gang goes before all others, whatever the keys and the queue.
        """

    @hookspec
    def moorage_queues(self, settings: Any) -> Iterable[QueueSource | QueueForest]:
        """Translate the objects of a watched kind into queues and pools. The planner enforces their limits."""

    @hookspec
    def moorage_sharing(self, settings: Any) -> Iterable[Sharing]:
        """Give ways for sibling queues to share. With none, queues go by their oldest pod, and none reclaims."""

    @hookspec
    def moorage_tenants(self, settings: Any) -> Iterable[TenantSource]:
        """Have the past usage of tenants kept, for the queues that go `by_past_usage`. The first source counts."""

    @hookspec
    def moorage_voters(self, settings: Any) -> Iterable[Voter]:
        """Vote on admitting a workload. A rejected one takes no quota, holds nothing and blocks nobody."""

    @hookspec
    def moorage_prechecks(self, settings: Any) -> Iterable[Precheck]:
        """Hold pods back for a cause that more nodes would not cure. The reason should not be `Unschedulable`."""

    @hookspec
    def moorage_filters(self, settings: Any) -> Iterable[Filter | ArrayFilter]:
        """Refuse nodes. A node must pass every filter, and is reported under the first that refuses it."""

    @hookspec
    def moorage_scorers(self, settings: Any) -> Iterable[Scorer | ArrayScorer]:
        """Prefer nodes. The highest sum of weight times normalised score wins, and ties go to the first name."""

    @hookspec
    def moorage_allotters(self, settings: Any) -> Iterable[Allotter]:
        """Pick a pod's devices or volumes on its node. The picks are part of the decision, and filters see them."""

    @hookspec
    def moorage_preparers(self, settings: Any) -> Iterable[Preparer]:
        """Get what was picked ready before the bind. A simulation makes their edits, and waits for nothing."""

    @hookspec
    def moorage_tactics(self, settings: Any) -> Iterable[Tactic]:
        """Switch on preemption, consolidation, reservation or gang release. Of the last three, the first counts."""

    @hookspec
    def moorage_shields(self, settings: Any) -> Iterable[Shield | Budget]:
        """Keep running pods from being evicted, but for a time limit. A gang cannot go whole if any member is safe."""

    @hookspec
    def moorage_projectors(
        self, settings: Any
    ) -> Iterable[Projector | JobProjector | PodKeeper | MetricSource | Subresource]:
        """Show the state: in objects, such as a queue's status, in metrics or in an API. Shadow writes no object."""

    @hookspec
    def moorage_webhooks(self, settings: Any) -> Iterable[Webhook]:
        """Change jobs and pods as they are created, and convert objects between versions. Simulations do both too."""

    @hookspec
    def moorage_subscribers(self, settings: Any) -> Iterable[Subscriber]:
        """Follow the log of a running controller. Neither a replay nor a simulation calls subscribers."""
