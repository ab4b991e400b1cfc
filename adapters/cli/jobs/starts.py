"""The expected starts of `squeue --start`, which are those of `moorage explain`."""

import math
from collections.abc import Sequence
from functools import cache
from http import HTTPStatus

from moorage.adapters.cli.query.client import Client
from moorage.adapters.remote.cluster import Cluster, connection_of
from moorage.adapters.remote.errors import RemoteError
from moorage.core.insight.answers import Explanation, Overview
from moorage.core.insight.questions import AskExplanation, AskOverview
from moorage.integrations.kjob.pods import seconds_at
from moorage.integrations.slurm.columns import Row
from moorage.integrations.slurm.elements import State, id_of


def with_expected_starts(cluster: Cluster, namespace: str, rows: Sequence[Row]) -> list[Row]:
    """Return the rows with their expected starts, the earliest first."""
    client = Client(connection_of(cluster), namespace, direct=False)
    # This fails if the query API is not served, so that a later 404 can only mean a job too new to be known.
    client.ask(AskOverview(namespace=namespace), Overview)

    @cache
    def start_of(kind: str, name: str) -> float | None:
        try:
            start = client.ask(AskExplanation(namespace=namespace, kind=kind, name=name), Explanation).expected_start
        except RemoteError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None
        return seconds_at(start) if start else None

    def expected(row: Row) -> float | None:
        if row.element.state is not State.PENDING:
            return None
        if row.indexes and row.element.pods:
            return start_of("pod", row.element.pods[0]["metadata"]["name"])
        # An element with no pod may be behind others of its array, whose start is not its own.
        return None if row.indexes.isdecimal() else start_of("job", row.job["metadata"]["name"])

    dated = (row._replace(expected=expected(row)) for row in rows)
    return sorted(dated, key=lambda row: (row.span[0] or row.expected or math.inf, id_of(row.job)))
