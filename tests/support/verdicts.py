"""Asks the real kube-scheduler, and Moorage, which nodes can take each pending pod.

kube-scheduler shows an extender exactly the nodes that passed its filters. Ours notes them and refuses them all, so
nothing gets bound and no probe disturbs another.
"""

from collections import Counter
from contextlib import asynccontextmanager

from aiohttp import web

from moorage.core.planning.placement.shapes import Shapes
from moorage.core.planning.scheduler_cache import SchedulerCache
from tests.support.kube import condition, eventually


@asynccontextmanager
async def extender(passed):
    async def refuse_all(request):
        asked = await request.json()
        passed[asked["Pod"]["metadata"]["name"]] = set(asked["NodeNames"])
        return web.json_response(
            {"NodeNames": [], "FailedAndUnresolvableNodes": dict.fromkeys(asked["NodeNames"], "noted")}
        )

    app = web.Application()
    app.router.add_post("/filter", refuse_all)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield {
            "urlPrefix": f"http://127.0.0.1:{runner.addresses[0][1]}",
            "filterVerb": "filter",
            "nodeCacheCapable": True,
        }
    finally:
        await runner.cleanup()


async def verdicts_of_kube_scheduler(plane, kube, names, reasons=("Unschedulable",)):
    """Return the feasible nodes of each named pod, once every pending pod has been refused for one of the reasons."""
    passed = {}

    async def all_judged():
        pending = await kube.items("Pod", fieldSelector="spec.nodeName=")
        return all(condition(pod).get("reason") in reasons for pod in pending)

    profile = {"schedulerName": "moorage", "plugins": {"postFilter": {"disabled": [{"name": "*"}]}}}
    async with extender(passed) as asked:
        with plane.kube_scheduler("moorage", extenders=[asked], profiles=[profile], percentageOfNodesToScore=100):
            await eventually(all_judged, seconds=240, every=1)
    return {name: passed.get(name, set()) for name in names}


def verdicts_of_moorage(scene):
    """Return the feasible nodes of each pending pod, and the reasons that the other nodes of its case were refused."""
    cache, shapes, verdicts, reasons = SchedulerCache(scene.policy), Shapes(scene.policy), {}, Counter()
    cache.catch_up(scene.state, scene.state.time)
    node_cache, rules = cache.node_cache, cache.node_finder.rules
    for pod in (scene.state.members[pod.key].pod for pod in scene.state.pods.values() if not pod.node):
        shape = shapes.of(pod, node_cache.selected_label_keys)
        cause = rules.precheck(pod, shape)
        reasons.update([cause.message] if cause else [])
        rows = [] if cause else rules.feasible(pod, shape.filters).nonzero()[0]
        verdicts[pod.name] = {node_cache.table.nodes[row].name for row in rows}
        own_nodes = node_cache.table.label("case")
        own = own_nodes.codes == own_nodes.numbers[pod.name.partition("-")[0]]
        for applied in shape.filters:
            reasons.update(refusal.reason for refusal in rules.cache.refusals(applied, pod, own))
    return verdicts, reasons
