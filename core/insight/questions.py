"""What can be asked. A question's fields are its query parameters, so they are part of the API."""

from datetime import datetime
from http import HTTPStatus
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from moorage.core.errors import MoorageError

GROUP, VERSION = "insight.moorage.dev", "v1"
PREFIX = f"/apis/{GROUP}/{VERSION}"

MOST_ITEMS = 1000
MOST_MANIFESTS = 5000
MOST_NEW_NODES = 5000
USAGE_KEYS = ("queue", "user", "namespace", "pool", "model", "day")

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=512)]
Text = Annotated[str, msgspec.Meta(max_length=512)]
Time = Annotated[datetime, msgspec.Meta(tz=True)]


class RefusedError(MoorageError):
    """A question is refused, with this HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = HTTPStatus(status)


class Question(msgspec.Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True, tag=True):
    """The base of all questions. `resource` is the last part of its path. The asker must be allowed to see
    `namespace`.
    """

    resource: ClassVar[str]
    namespace: Text = ""


class _Timed(Question, frozen=True, kw_only=True):
    """A question about the moment `at`, or about the present if that is None."""

    at: Time | None = None


class Paged(_Timed, frozen=True, kw_only=True):
    """A question for a list. `continue_` comes from the page before, and all the pages are of one moment."""

    limit: Annotated[int, msgspec.Meta(ge=1, le=MOST_ITEMS)] = 500
    continue_: Text = msgspec.field(default="", name="continue")


class AskOverview(_Timed, frozen=True):
    """The cluster's totals."""

    resource = "overview"


class AskQueues(Paged, frozen=True):
    """The list of queues."""

    resource = "queues"


class AskNodes(Paged, frozen=True, kw_only=True):
    """The list of nodes. With `detail`, which has label keys with commas, each row has a `NodeDetail`."""

    resource = "nodes"
    detail: Annotated[str, msgspec.Meta(max_length=4096)] | None = None


class AskWorkloads(Paged, frozen=True, kw_only=True):
    """The list of workloads. `queue` includes the queues below it, and `search` is a part of NAMESPACE/NAME."""

    resource = "workloads"
    state: Literal["", "Waiting", "Running", "Finished"] = ""
    queue: Text = ""
    node: Text = ""
    search: Text = ""


class AskExplanation(_Timed, frozen=True, kw_only=True):
    """Why one workload is in its state."""

    resource = "explanation"
    namespace: Name
    kind: Name
    name: Name


class AskHistory(Paged, frozen=True, kw_only=True):
    """What has happened to one workload."""

    resource = "history"
    namespace: Name
    kind: Name
    name: Name


class AskUsage(Question, frozen=True, kw_only=True):
    """Usage in a period, which is by default all that the log has."""

    resource = "usage"
    since: Time | None = None
    until: Time | None = None


class AskTotals(Question, frozen=True, kw_only=True):
    """Hours in a period, which is by default all that is kept. `by` has some of `USAGE_KEYS`, with commas."""

    resource = "totals"
    by: Text = "queue"
    since: Time | None = None
    until: Time | None = None


class AskEvents(Question, frozen=True, kw_only=True):
    """The events after a cursor. Without one the answer has no items, only the cursor of the present."""

    resource = "events"
    after: Text = ""
    limit: Annotated[int, msgspec.Meta(ge=1, le=MOST_ITEMS)] = 500


class AskWhatIf(Question, frozen=True, kw_only=True):
    """The body of a POST.

    `namespace` is for the manifests that name none, and `origins` says where each came from, for messages. `clone` says
    how many more nodes to add like each of these.
    """

    resource = "whatif"
    manifests: Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MOST_MANIFESTS)] = []
    origins: list[str] = []
    drain: Annotated[list[Name], msgspec.Meta(max_length=MOST_NEW_NODES)] = []
    clone: dict[Name, Annotated[int, msgspec.Meta(ge=1, le=MOST_NEW_NODES)]] = {}


AnyQuestion = (
    AskOverview
    | AskQueues
    | AskNodes
    | AskWorkloads
    | AskExplanation
    | AskHistory
    | AskUsage
    | AskTotals
    | AskEvents
    | AskWhatIf
)


class AskSubresource(Question, frozen=True, kw_only=True):
    """A plugin's `Subresource` of one object. It has routes and rights of its own, so it is no `AnyQuestion`."""

    api_version: str
    plural: str
    subresource: str
    name: str
    query: dict[str, str] = {}


# All that a query worker answers.
Query = AnyQuestion | AskSubresource
