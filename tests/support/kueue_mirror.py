"""A scene in which the plugins' companions, such as Workloads, are written as the job reconciler would."""

import copy

import msgspec
from msgspec.structs import replace

from moorage.core.api import JobProjector, Lookup, Observed, Started, timestamp
from moorage.core.fold.jobs.building import job_info
from moorage.core.fold.jobs.desired import desired_edit
from moorage.integrations.kueue.objects import WORKLOAD
from moorage.integrations.kueue.terms import workload_name
from tests.support.scene import Scene

TEMPLATE = {"spec": {"containers": [{"name": "c", "resources": {"limits": {"cpu": "1"}}}]}}


def merged(old, patch):
    if not (isinstance(old, dict) and isinstance(patch, dict)):
        return copy.deepcopy(patch)
    return {
        key: value
        for key, value in (old | {k: merged(old.get(k), v) for k, v in patch.items()}).items()
        if value is not None
    }


class Mirrored(Scene):
    def __init__(self, *objects, **options):
        self.stored = {}
        super().__init__(*objects, **options)

    def job(self, name):
        jobs = (each for each in self.state.jobs.values() if not each.resolved.id.is_growth)
        return next(each for each in jobs if each.resolved.id.name == name)

    def workload(self, name):
        return self.stored["Workload", workload_name(self.job(name).resolved.source)]

    def status(self, name):
        return self.workload(name)["status"]

    def conditions(self, name):
        return {each["type"]: (each["status"], each["reason"]) for each in self.status(name)["conditions"]}

    def checks(self, name):
        return {each["name"]: each for each in self.status(name).get("admissionChecks", ())}

    def answer(self, name, check, state, **fields):
        """Write as a check's controller."""
        self.checks(name)[check].update(state=state, lastTransitionTime=timestamp(self.now, "seconds"), **fields)
        self.publish(self.workload(name))

    def starts(self, name):
        edit = desired_edit(self.job(name))
        return bool(edit and edit.reason == "Started")

    def restart(self):
        """As far as admissions go, this is a restart without the log."""
        self.record(Started(self.policy.record))

    def all(self, kind):
        return [each for (stored_kind, _), each in self.stored.items() if stored_kind == kind]

    def resume(self, name):
        found = self.state.objects("Job.batch")[f"default/{name}"]
        self.change(found, job=replace(found.job, suspended=False))

    def publish(self, manifest, kind=WORKLOAD):
        name = manifest["metadata"]["name"]
        manifest["metadata"] |= {"namespace": "default", "uid": f"uid-{name}"}
        self.stored[kind.name, name] = manifest
        self.record(Observed(self.policy.decoder(kind).decode(msgspec.json.encode(manifest)).object))

    def settle(self):
        """Plan and write until nothing changes."""
        for _ in range(20):
            before = self.state.seq
            self.plan()
            for key in sorted(key for key, each in self.state.jobs.items() if not each.resolved.id.is_growth):
                self.mirror(key)
            if self.state.seq == before:
                return
        raise AssertionError("it does not settle")

    def mirror(self, key):
        info, lookup = job_info(self.state.jobs[key], self.state), Lookup(self.state.objects)
        for _, projector in self.policy.projectors:
            if isinstance(projector, JobProjector) and (companion := projector.project(info, lookup)):
                for each in (companion, *companion.related):
                    self.write(each, {role.name: TEMPLATE for role in info.job.roles})

    def write(self, companion, templates):
        for each in companion.attachments:
            self.stored.pop((each.kind.name, each.name), None)
            if body := each.body and each.body(templates):
                self.stored[each.kind.name, each.name] = body
        if companion.delete:
            del self.stored[companion.kind.name, companion.name]
            self.delete(self.state.objects(companion.kind.id)[f"default/{companion.name}"])
            return
        before = self.stored.get((companion.kind.name, companion.name), {})
        body = companion.body(templates) if callable(companion.body) else companion.body
        after = merged(before, body or {})
        if companion.revise_spec:
            after["spec"] = companion.revise_spec(after["spec"])
        if companion.status is not None:
            after["status"] = copy.deepcopy(companion.status)
        if after != before:
            self.publish(after, companion.kind)
