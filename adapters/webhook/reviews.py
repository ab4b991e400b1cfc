"""Answers the API server's AdmissionReviews and ConversionReviews. Nothing is written, so a dry run needs no care."""

import logging
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Annotated, Any, Literal

import jsonpatch
import msgspec

from moorage.core.errors import FieldError
from moorage.core.policy import Policy
from moorage.core.webhooks.submission import convert

log = logging.getLogger(__name__)


class _Wire(msgspec.Struct, rename="camel"):
    """A struct with camelCase fields."""


class _Head(_Wire):
    """The fields that every object has."""

    api_version: str
    kind: str
    metadata: dict[str, Any] = {}


class User(msgspec.Struct, frozen=True):
    """The UserInfo of whoever made the request."""

    username: str = ""
    groups: tuple[str, ...] = ()
    extra: dict[str, list[str] | None] = {}


class _Options(_Wire):
    grace_period_seconds: int | None = None


class AdmissionRequest(_Wire):
    """An AdmissionReview's `request`. An update or a deletion has an `old_object`."""

    uid: str
    operation: str
    # It becomes a part of a URL.
    namespace: Annotated[str, msgspec.Meta(pattern=r"^[-a-z0-9]{0,63}\Z")] = ""
    object: dict[str, Any] | None = None
    old_object: dict[str, Any] | None = None
    user_info: User = User()
    options: _Options | None = None

    @property
    def grace(self) -> int:
        """The grace period that a deletion asks for, or 0."""
        return (self.options and self.options.grace_period_seconds) or 0


class _AdmissionReview(_Wire):
    api_version: Literal["admission.k8s.io/v1"]
    kind: Literal["AdmissionReview"]
    request: AdmissionRequest


class _ConversionRequest(_Wire):
    uid: str
    objects: list[dict[str, Any]]
    version: str = msgspec.field(name="desiredAPIVersion")


class _ConversionReview(_Wire):
    api_version: Literal["apiextensions.k8s.io/v1"]
    kind: Literal["ConversionReview"]
    request: _ConversionRequest


# Changes the request's object in place, or raises FieldError to refuse it. It may return warnings for the submitter.
Step = Callable[[AdmissionRequest, dict[str, Any]], Awaitable[list[str] | None]]


class UnreadableError(Exception):
    """Something that the answer depends on could not be read."""


async def answer_admission(body: bytes, step: Step) -> dict[str, Any]:
    """Return the reply to an AdmissionReview. Raise msgspec.DecodeError if the body is not one."""
    review = msgspec.json.decode(body, type=_AdmissionReview)
    verdict = await _verdict(review.request, step)
    return {"apiVersion": review.api_version, "kind": review.kind, "response": {"uid": review.request.uid, **verdict}}


def answer_conversion(body: bytes, policy: Policy) -> dict[str, Any]:
    """Return the reply to a ConversionReview. Raise msgspec.DecodeError if the body is not one."""
    review = msgspec.json.decode(body, type=_ConversionReview)
    outcome = _converted(review.request, policy)
    return {"apiVersion": review.api_version, "kind": review.kind, "response": {"uid": review.request.uid, **outcome}}


async def _verdict(request: AdmissionRequest, step: Step) -> dict[str, Any]:
    """Run the step on a copy of the object, and return its changes as a JSON patch, or its refusal."""
    is_slow_deletion = request.operation == "DELETE" and request.grace
    if not (is_slow_deletion or request.operation in ("CREATE", "UPDATE")):
        return {"allowed": True}
    subject = request.old_object if is_slow_deletion else request.object
    head = msgspec.convert(subject, _Head)
    if request.operation == "UPDATE":
        msgspec.convert(request.old_object, _Head)
    given = {**(subject or {}), "metadata": {**head.metadata, "namespace": request.namespace}}
    changed = msgspec.json.decode(msgspec.json.encode(given))
    try:
        warnings = await step(request, changed)
    except UnreadableError as error:
        return _refusal(head, HTTPStatus.SERVICE_UNAVAILABLE, str(error))
    except FieldError as error:
        return _refusal(head, HTTPStatus.FORBIDDEN, str(error))
    if is_slow_deletion:
        return {"allowed": True}
    try:
        patch = jsonpatch.make_patch(given, changed).patch
        encoded = msgspec.json.encode(patch)
    except TypeError as error:
        return _refusal(head, HTTPStatus.INTERNAL_SERVER_ERROR, f"a plugin wrote what is not JSON: {error}")
    verdict = {"allowed": True, "patchType": "JSONPatch", "patch": encoded} if patch else {"allowed": True}
    return {**verdict, "warnings": warnings} if warnings else verdict


def _refusal(head: _Head, code: HTTPStatus, cause: str) -> dict[str, Any]:
    log.info("submission refused", extra={"object": _title(head), "cause": cause})
    return {"allowed": False, "status": {"code": code.value, "message": cause}}


def _converted(request: _ConversionRequest, policy: Policy) -> dict[str, Any]:
    for manifest in request.objects:
        head = msgspec.convert(manifest, _Head)
        try:
            if not convert(manifest, request.version, policy):
                raise FieldError("", "no enabled plugin converts its kind; is --serve missing?")
        except FieldError as error:
            log.warning("conversion failed", extra={"object": _title(head), "cause": str(error)})
            return {"result": {"status": "Failure", "message": f"{_title(head)}: {error}"}}
    return {"result": {"status": "Success"}, "convertedObjects": request.objects}


def _title(head: _Head) -> str:
    """Name an object in a message. One with a generateName has no name until after admission."""
    return f"{head.kind}/{head.metadata.get('name') or head.metadata.get('generateName', '')}"
