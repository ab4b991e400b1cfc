"""Each test names a `kind` and its `queues`, and gets a `bed` in a cluster that has that kind's operators."""

import os
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import pytest

from tests.operators.bed import Bed, Cluster
from tests.operators.containers import Nodes, ray_dashboards
from tests.support.actors import acting
from tests.support.kube import administering
from tests.support.process import moorage_running
from tests.support.programs import find_programs


def pytest_collection_modifyitems(items):
    """Put the tests of one operator together, so that its cluster is started once."""
    places = [index for index, item in enumerate(items) if Path(__file__).parent in item.path.parents]
    ordered = sorted((items[index] for index in places), key=lambda item: repr(item.callspec.params["kind"].operators))
    for index, item in zip(places, ordered, strict=True):
        items[index] = item


@pytest.fixture(scope="package")
def cluster_with(tmp_path_factory):
    if not os.environ.get("OPERATORS"):
        pytest.skip("OPERATORS names no folder with the real operators: see docs/jobs.md")
    if Path("/proc/self/net/route").read_text().splitlines()[1:]:
        pytest.fail("some operators listen on every address, so use `make test-operators`, which has its own network")
    home, programs, current = Path(os.environ["OPERATORS"]).resolve(), find_programs(), {}

    def cluster_with(operators):
        if missing := [each.name for each in operators if not (home / "bin" / each.name).exists()]:
            pytest.skip(f"{home / 'bin'} has no {missing[0]}")
        if operators not in current:
            stack.close()
            current.clear()
            current[operators] = stack.enter_context(
                Cluster(operators, home, programs, tmp_path_factory.mktemp(operators[-1].name))
            )
        return current[operators]

    with ExitStack() as stack:
        yield cluster_with


@pytest.fixture
def cluster(cluster_with, kind):
    return cluster_with(kind.operators)


@pytest.fixture
async def bed(cluster, kind, queues, tmp_path):
    async with AsyncExitStack() as stack:

        async def start(*arguments):
            running = moorage_running(cluster.plane.moorage_kubeconfig, tmp_path / "data", arguments)
            process = await stack.enter_async_context(running)
            await process.ready()
            return process

        kube = await stack.enter_async_context(administering(cluster.plane))
        nodes = Nodes(kube)
        await stack.enter_async_context(acting(kube, nodes))
        await stack.enter_async_context(ray_dashboards(nodes))
        bed = Bed(kube, nodes, start, stack, tmp_path, kind, queues)
        stack.push_async_callback(bed.clear)
        yield bed
        print(await bed.describe())
    for installation in cluster.installations:
        installation.check_alive()
