"""Stands in for the HTTP client below Moorage's real executor, and refuses writes while a webhook is down."""

import asyncio
from collections import Counter

import jsonpatch
import msgspec

from moorage.adapters.kubernetes.client import ApiError
from tests.support.full_cluster.api_server import MOORAGE, check_preconditions
from tests.support.full_cluster.clock import now
from tests.support.full_cluster.objects import merge_patch


class Webhooks:
    """Admission webhooks that fail closed. Each guards a resource, such as `jobs` or `pods/eviction`."""

    def __init__(self):
        self.refusals = Counter()
        self._down_until = {}

    def take_down(self, resource, seconds):
        self._down_until[resource] = max(self._down_until.get(resource, 0), now() + seconds)

    def admit(self, resource):
        if now() < self._down_until.get(resource, 0):
            self.refusals[resource] += 1
            raise ApiError(500, 'failed calling webhook "policy.example.com": connection refused')


class Client:
    def __init__(self, cluster, kinds, dice):
        self._cluster, self._api, self._dice = cluster, cluster.api, dice
        self._kinds = {kind.plural: kind.name for kind in kinds}
        # A process that has been killed sends nothing more.
        self.connected = True

    async def request(self, method, path, *, params=None, body=None, content_type=""):
        body = msgspec.json.decode(msgspec.json.encode(body))
        await asyncio.sleep(self._dice.uniform(0.002, 0.02))
        if not self.connected:
            raise asyncio.CancelledError
        # What follows the group, the version and the namespace.
        parts = path.split("/")[3 if path.startswith("/api/") else 4 :]
        plural, name, subresource = [*parts[2 if parts[0] == "namespaces" else 0 :], "", ""][:3]
        if method == "GET":
            return msgspec.json.encode(self._api.get(self._kinds[plural], name))
        if plural == "events":
            self._cluster.events.append((now(), body))
            return b"{}"
        dry_run = "dryRun" in (params or {})
        found = self._api.get(self._kinds[plural], name) if name else None
        self._cluster.webhooks.admit(f"{plural}/{subresource}".rstrip("/"))
        if found is None:
            reply = self._api.create(merge_patch(body, {"metadata": {"namespace": "default"}}), MOORAGE)
        elif method in ("PUT", "PATCH"):
            new = body if method == "PUT" else _patched(found, body, content_type)
            reply = self._api.replace(new, MOORAGE, status=subresource == "status", dry_run=dry_run)
        elif subresource == "binding":
            check_preconditions(found, body["metadata"])
            reply = self._api.bind(found, body["target"]["name"], MOORAGE)
        else:
            options = body["deleteOptions"] if subresource == "eviction" else body
            check_preconditions(found, options.get("preconditions", {}))
            reply = dry_run or self._api.delete(found, MOORAGE, grace=options.get("gracePeriodSeconds"))
        return msgspec.json.encode(reply)

    async def send(self, method, path, body, content_type=""):
        return await self.request(method, path, body=body, content_type=content_type)


def _patched(manifest, patch, content_type):
    if "json-patch" in content_type:
        try:
            return jsonpatch.apply_patch({"status": {}, **manifest}, patch)
        except (jsonpatch.JsonPatchException, jsonpatch.JsonPointerException) as error:
            raise ApiError(422, str(error)) from error
    if "strategic" in content_type and "conditions" in patch.get("status", {}):
        conditions = {each["type"]: each for each in manifest["status"].get("conditions", ())}
        for each in patch["status"]["conditions"]:
            conditions[each["type"]] = merge_patch(conditions.get(each["type"]), each)
        patch = {**patch, "status": {**patch["status"], "conditions": list(conditions.values())}}
    return merge_patch(manifest, patch)
