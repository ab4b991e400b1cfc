from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.node import images, machine
from tests.node.cluster import cluster_running
from tests.node.jobs import Jobs
from tests.node.namespaces import why_unavailable
from tests.node.people import Administrator
from tests.node.programs import node_programs
from tests.support.helm import helm_program
from tests.support.programs import ProgramsMissingError


@pytest.fixture(scope="session", autouse=True)
def _machine_left_as_it_was():
    """Whoever asks for these tests wants them run, so what is missing ends the run instead of skipping them."""
    if reason := why_unavailable():
        pytest.exit(reason, returncode=1)
    try:
        node_programs()
    except ProgramsMissingError as missing:
        pytest.exit(str(missing), returncode=1)
    helm_program()
    before = machine.traces()
    yield
    assert machine.traces() == before


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    """Futures of this tree's version and of the released one, which are built while clusters start and tests wait.

    Their thread is started before this one enters a cluster's network, from which no package could be fetched.
    """
    directory = tmp_path_factory.mktemp("image")
    images.base_archive()
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(images.this_version, directory), thread.submit(images.released_version)
        thread.shutdown(cancel_futures=True)
    # It is large, and pytest keeps the folders of its last runs.
    (directory / "moorage.tar").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def dra():
    """No DRA driver. A file of tests that wants one on each node overrides this."""


@pytest.fixture(scope="module")
def cluster(builds, dra, tmp_path_factory):
    """A new cluster for each file of tests, with the base image. Its folder has the log of every program and pod."""
    with cluster_running(tmp_path_factory.mktemp("cluster"), [images.base_archive()], dra) as cluster:
        yield cluster
        processes = machine.processes_beside(cluster.namespaces.pid)
    assert machine.alive(processes) == []


@pytest.fixture(scope="module")
def new(builds, cluster):
    """This tree's version, with its image on the nodes."""
    version = builds[0].result()
    cluster.load(version.archive)
    return version


@pytest.fixture(scope="module")
def admin(cluster):
    return Administrator(cluster)


@pytest.fixture
def jobs(cluster, request):
    jobs = Jobs(cluster, cluster.directory / request.node.name)
    yield jobs
    jobs.remove_all()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Add the state of the cluster to the report of a failure, since the cluster is gone by the time it is read."""
    report = yield
    if report.failed and call.when != "teardown" and (cluster := item.funcargs.get("cluster")):
        report.sections.append((f"the cluster, whose logs are in {cluster.directory}", Administrator(cluster).survey()))
    return report
