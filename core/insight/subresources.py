"""Answers a request for a subresource that a plugin serves, such as Kueue's pending workloads."""

from http import HTTPStatus
from typing import Any

from moorage.core.fold.jobs.building import job_info
from moorage.core.framework.exports import ApiRequest
from moorage.core.framework.jobs import Phase
from moorage.core.insight.context import QueryContext
from moorage.core.insight.questions import AskSubresource, RefusedError


def subresource(context: QueryContext, asked: AskSubresource) -> dict[str, Any]:
    """Return the plugin's answer. The caller has checked that the user may have it."""
    wanted = (asked.api_version, asked.plural, asked.subresource)
    served = (each for each in context.policy.subresources if (each.api_version, each.resource, each.name) == wanted)
    if (found := next(served, None)) is None:
        raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, f"Moorage does not serve {asked.api_version} at present")
    state = context.state
    positions = context.planner.queue_positions(state, context.now)
    keys = [key for key, job_state in state.jobs.items() if job_state.phase is Phase.WAITING]
    keys.sort(key=lambda key: (key not in positions, positions.get(key, 0), key))
    waiting = [job_info(state.jobs[key], state) for key in keys]
    view = context.planner.view(state, context.now)
    try:
        answer = found.answer(ApiRequest(asked.namespace, asked.name, asked.query, view, waiting))
    except ValueError as error:
        raise RefusedError(HTTPStatus.BAD_REQUEST, str(error)) from None
    if answer is None:
        raise RefusedError(HTTPStatus.NOT_FOUND, f'{asked.plural} "{asked.name}" not found')
    return {"kind": found.kind, "apiVersion": found.api_version, **answer}
