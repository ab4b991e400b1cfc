"""The steps of `moorage migrate --apply` and `--undo`, in their order.

Moorage stands back while a pod of the other system exists. So the first write creates such a pod, which is never
scheduled, and the last deletes it. In between, work changes hands while neither side acts, and Moorage's webhook holds
new jobs back. Each step is worked out from the cluster as it then is, so a second run goes on where the first stopped.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal

from moorage.adapters.api_paths import kind_path
from moorage.adapters.cli.migrate.sides import Sides
from moorage.adapters.cli.printing.text import complain, note
from moorage.adapters.cli.release.cluster import apply_step
from moorage.adapters.cli.release.installation import DEPLOYMENT, Installation
from moorage.adapters.remote.paths import Manifest
from moorage.adapters.tls.ca_bundle import API_SERVICE, CRD
from moorage.adapters.webhook.address import CONVERT_PATH
from moorage.core.errors import MoorageError
from moorage.core.fold.jobs.mutations import Changed
from moorage.core.framework.takeover import MIGRATION_POD
from moorage.core.handover import switches
from moorage.core.handover.snapshot import Snapshot, step_if_needed, target_of
from moorage.core.handover.work import plan_giving_back, plan_taking
from moorage.core.model.objects import POD
from moorage.core.paths import get_path, set_path
from moorage.core.release.plan import ReleaseStep, title

# The placeholder's scheduling gate, and its annotation that says how far the migration has come.
_MIGRATION = "moorage.dev/migration"
_STAGE = ("metadata", "annotations", _MIGRATION)
Stage = Literal["taking", "giving-back", "given-back"]
# A controller that stands back first finishes its writes, for 15 s at the most.
STANDING_BACK_SECONDS = 17.0
_POLL_SECONDS = 0.5


class Switch:
    """Makes the changes, and lists each in `changes`. With `dry_run` it only lists them."""

    def __init__(
        self, sides: Sides, changes: list[dict[str, str]], *, dry_run: bool, force: bool, timeout: float
    ) -> None:
        self._sides, self._connection, self.changes = sides, sides.connection, changes
        self._dry_run, self._force, self._timeout = dry_run, force, timeout
        self._placeholder_path = kind_path(POD, sides.namespace, name=MIGRATION_POD)

    @property
    def stage(self) -> Stage | None:
        """How far an unfinished migration has come, or None if there is none."""
        stage: Stage | None = get_path(self._connection.find(self._placeholder_path), _STAGE)
        return stage

    @property
    def is_stopped(self) -> bool:
        """Whether a migration has scaled the other system to zero."""
        return not any(self._stopping(self._sides.deployments()))

    def apply(self, snapshot: Callable[[], Snapshot]) -> None:
        sides, operators = self._sides, self._sides.parts(operators=True)
        steps = (self._stopping([*operators, *self._replaced()]), self._webhooks(on=False), self._redirecting())
        if not (self.stage or any(map(any, steps))):
            return
        self._enter("taking")
        self._run(self._stopping(operators))
        self._wait(f"{sides.name}'s operator to go", lambda: not sides.has_pods(operators))
        # Its webhooks fail closed, so they go before it does.
        self._run(self._webhooks(on=False))
        self._run(self._stopping(self._replaced()))
        self._wait(f"{sides.name}'s pods to go", self._has_no_pods)
        self._run(ReleaseStep(kind, target_of(kind, each), "delete") for kind, each in sides.leftovers())
        # While it runs, it would put its own certificate back into these.
        self._run(self._redirecting())
        self._run(plan_taking(snapshot(), self._sides.takeover), can_skip=True)
        self._leave()

    def undo(self, snapshot: Callable[[], Snapshot]) -> None:
        """`snapshot` raises to refuse. It is called before the first write, and again once Moorage has stood back."""
        stage, has_work = self.stage, any(map(switches.is_switched, self._sides.deployments()))
        operators = self._sides.parts(operators=True)
        steps = (self._starting([*operators, *self._replaced()]), self._webhooks(on=True), self._restoring())
        if not (stage or any(map(any, steps))):
            return
        if has_work and stage != "given-back":
            found = snapshot()
            self._enter("giving-back")
            if not self._dry_run:
                note("waiting for Moorage to stand back")
                time.sleep(STANDING_BACK_SECONDS)
                found = snapshot()
            self._run(plan_giving_back(found, self._sides.takeover), can_skip=True)
        self._enter("given-back")
        self._run(self._restoring())
        self._run(self._starting(self._replaced()))
        self._wait(f"{self._sides.name} to be ready", self._is_ready)
        self._run(self._webhooks(on=True))
        self._run(self._starting(operators))
        self._leave()

    def _replaced(self) -> list[Manifest]:
        return [*self._sides.deployments(), *self._sides.parts(operators=False)]

    def _webhooks(self, *, on: bool) -> Iterator[ReleaseStep]:
        for kind, each, but_for in self._sides.webhook_configurations():
            action = "switch on" if on else "switch off for what Moorage's webhook does" if but_for else "switch off"
            yield from step_if_needed(kind, each, action, partial(switches.switch_webhooks, on=on, but_for=but_for))

    def _stopping(self, deployments: Iterable[Manifest]) -> Iterator[ReleaseStep]:
        for each in deployments:
            yield from step_if_needed(DEPLOYMENT, each, "scale to zero", switches.stop)

    def _starting(self, deployments: Iterable[Manifest]) -> Iterator[ReleaseStep]:
        for each in deployments:
            yield from step_if_needed(DEPLOYMENT, each, "scale up", switches.switch_back)

    def _redirecting(self) -> Iterator[ReleaseStep]:
        convert = partial(switches.redirect_conversion, client_config=self._sides.our_conversion(), path=CONVERT_PATH)
        for each in self._sides.crds():
            yield from step_if_needed(CRD, each, "have Moorage convert it", convert)
        serve = partial(switches.redirect_api, ours=self._sides.our_api())
        for each in self._sides.api_services():
            yield from step_if_needed(API_SERVICE, each, "have Moorage serve it", serve)

    def _restoring(self) -> Iterator[ReleaseStep]:
        for kind, found in ((CRD, self._sides.crds()), (API_SERVICE, self._sides.api_services())):
            for each in found:
                yield from step_if_needed(kind, each, f"point it at {self._sides.name} again", switches.switch_back)

    def _has_no_pods(self) -> bool:
        sides = self._sides
        is_gone = all(pod["metadata"]["name"] == MIGRATION_POD for pod in sides.pods())
        return is_gone and not sides.has_pods(sides.parts(operators=False))

    def _is_ready(self) -> bool:
        return all(Installation(each).is_rolled_out or not each["spec"]["replicas"] for each in self._replaced())

    def _run(self, steps: Iterable[ReleaseStep], *, can_skip: bool = False) -> None:
        """Try every step, and then raise if any failed. With `can_skip`, `--force` goes on past those."""
        failed = 0
        for step in steps:
            name = title(step.kind.name, step.target)
            try:
                if not self._dry_run:
                    apply_step(self._connection, step)
            except Exception as error:  # noqa: BLE001 - a user can write anything in a job's record of what to restore
                complain(f"{name}: {error}")
                failed += 1
            else:
                self.changes.append({"object": name, "action": step.action})
        if failed and not (can_skip and self._force):
            raise MoorageError(f"{failed} of the changes failed{', which --force would skip' if can_skip else ''}")

    def _wait(self, what: str, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._timeout
        if self._dry_run or is_done():
            return
        note(f"waiting for {what}")
        while not is_done():
            if time.monotonic() > deadline:
                raise MoorageError(f"waited {self._timeout:g} s for {what}")
            time.sleep(_POLL_SECONDS)

    def _enter(self, stage: Stage) -> None:
        if self._dry_run:
            return
        if found := self._connection.find(self._placeholder_path):
            for step in step_if_needed(POD, found, stage, partial(_set_stage, stage=stage)):
                apply_step(self._connection, step)
        else:
            self._connection.request("POST", kind_path(POD, self._sides.namespace), body=self._placeholder(stage))

    def _placeholder(self, stage: Stage) -> Manifest:
        """It has the spec of the system's own pods, which its namespace's policies are sure to allow."""
        spec = Installation(self._sides.deployments()[0]).pod_spec | {"schedulingGates": [{"name": _MIGRATION}]}
        metadata = {"name": MIGRATION_POD, "labels": self._sides.system.labels[0], "annotations": {_MIGRATION: stage}}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def _leave(self) -> None:
        if not self._dry_run:
            self._connection.request("DELETE", self._placeholder_path)


def _set_stage(placeholder: dict[str, Any], stage: Stage) -> Changed | None:
    if get_path(placeholder, _STAGE) == stage:
        return None
    set_path(placeholder, _STAGE, stage)
    return Changed.OBJECT
