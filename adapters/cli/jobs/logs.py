"""`moorage logs`."""

from collections.abc import Sequence
from http import HTTPStatus

from moorage.adapters.cli.jobs.log_streams import check_containers, sources, write
from moorage.adapters.cli.jobs.lookup import pods_of, workloads_of
from moorage.adapters.cli.jobs.wait import follow_logs
from moorage.adapters.cli.printing.text import note
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.errors import RemoteError
from moorage.adapters.remote.logs import Log
from moorage.adapters.remote.paths import Manifest, title_of
from moorage.integrations.kjob.status import progress


def print_logs(cluster: Cluster, root: Manifest, containers: Sequence[str], *, follow: bool) -> bool:
    """Return whether all could be read."""
    check_containers(root, containers)
    if follow:
        return follow_logs(cluster, root, containers)
    pods, whole = pods_of(cluster, root), True
    found = list(sources(root, pods, containers))
    if not found:
        note(f"{title_of(root)} has no log to show; its state is {progress(root, pods, workloads_of(cluster, root))}")
    for pod, container, prefix in found:
        try:
            for lines in Log(connection_of(cluster), pod, container).read(follow=False):
                write(prefix, lines)
        except RemoteError as error:
            if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise
            # One lost node should not hide what the others wrote.
            note(f"cannot read the log of {pod['metadata']['name']}: {error}")
            whole = False
    return whole
