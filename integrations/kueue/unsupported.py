"""AppWrapper, which Kueue queues and Moorage does not. It is watched only so that each one can be told so."""

from collections.abc import Iterator

from moorage.core.api import Kind, Object, ignored_label_warning
from moorage.integrations.kueue.keys import QUEUE_NAME

_VERSION, _NAME = "workload.codeflare.dev/v1beta2", "AppWrapper"


def _remarks(wrapper: Object[None]) -> Iterator[str]:
    if QUEUE_NAME in wrapper.labels:
        yield ignored_label_warning(_VERSION, _NAME, QUEUE_NAME)


APP_WRAPPER: Kind[None] = Kind(_VERSION, _NAME, "appwrappers", optional=True, remarks=_remarks)
