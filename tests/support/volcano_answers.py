"""Asks the real Volcano what it does in the cases of `volcano_cases`.

`python -m tests.support.volcano_answers FIRST LAST` prints the lines of tests/integrations/volcano_answers.txt for
these seeds. It needs the variables that `real_volcano` names.
"""

import asyncio
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.control_plane import ControlPlane
from tests.support.dialects import volcano_conf, volcano_queue
from tests.support.kube import administering
from tests.support.peer_cases import Gang, Outcome, answer_line, at_rest, delete
from tests.support.programs import find_programs
from tests.support.real_volcano import QUEUES, conf_text, open_queues, volcano_running
from tests.support.volcano_cases import LEAVES, PARENTS, PRIORITY_CLASSES, case_of, conf_of, nodes_of

# With this it places nothing, so that it sees all of a change before it acts on any.
_PAUSED = conf_text(volcano_conf("backfill", ["gang"]))


async def answers(seeds, directory):
    """Yield each seed with its outcomes."""
    with ControlPlane(find_programs(), directory) as plane:
        async with volcano_running(plane, _PAUSED, period="20ms") as volcano, administering(plane) as kube:
            await kube.create(PRIORITY_CLASSES)
            for name in (*PARENTS, *LEAVES):
                # Equal queues go by their age in seconds, and then by UID.
                await kube.create(volcano_queue(name))
                await asyncio.sleep(1.1)
            await open_queues(kube)
            for seed in seeds:
                yield seed, await _play(kube, volcano, case_of(seed))


async def _play(kube, volcano, case):
    setup, present, outcomes = case.options["setup"], {}, []

    async def resume():
        await volcano.cycle()
        volcano.configure(conf_text(conf_of(setup)))

    for name in (*PARENTS, *LEAVES):
        change = [{"op": "add", "path": "/spec", "value": setup.queues.get(name, {})}]
        await kube.request("PATCH", f"{QUEUES}/{name}", change, "application/json-patch+json")
    await kube.create(nodes_of(setup))
    await resume()
    for step in case.steps:
        if isinstance(step, Gang):
            present[step.name] = step
            group, *pods = case.write(step)
            # It ignores the pods until their group is there.
            await kube.create(pods, at_once=8)
            await kube.create(group)
        else:
            volcano.configure(_PAUSED)
            await volcano.cycle(2)
            await delete(kube, case.write(present.pop(step.name)))
            await resume()
        await volcano.cycle(2)
        outcomes.append(Outcome.of(present, await at_rest(kube, volcano.cycle)))
    volcano.configure(_PAUSED)
    await volcano.cycle(2)
    await asyncio.gather(*(delete(kube, case.write(gang)) for gang in present.values()))
    await delete(kube, nodes_of(setup))
    return outcomes


async def _print(seeds):
    with TemporaryDirectory() as folder:
        async for seed, outcomes in answers(seeds, Path(folder)):
            print(answer_line(seed, outcomes), flush=True)


if __name__ == "__main__":
    asyncio.run(_print(range(int(sys.argv[1]), int(sys.argv[2]) + 1)))
