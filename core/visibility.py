"""Which namespaces somebody may see the details of, and the hiding of other tenants' names in messages."""

from collections.abc import Iterable

import msgspec

from moorage.core.model.pod import Cause, Mention


class Visibility(msgspec.Struct, frozen=True):
    """The namespaces that a reader may see. None is all of them."""

    namespaces: frozenset[str] | None

    def sees(self, namespace: str) -> bool:
        return self.namespaces is None or not namespace or namespace in self.namespaces

    def redact(self, message: str, mentions: Iterable[Mention]) -> str:
        """Return the message without the names that it mentions and that this reader may not see."""
        hidden = (each for each in mentions if not self.sees(each.namespace))
        # Longest first, since one name may begin with another.
        for mention in sorted(hidden, key=lambda each: -len(each.name)):
            message = message.replace(mention.name, f"another {mention.what}")
        return message

    def message_of(self, cause: Cause) -> str:
        return self.redact(cause.message, cause.mentions)


EVERYTHING = Visibility(None)


def as_seen_in(namespace: str, cause: Cause) -> Cause:
    """Return the cause as it may be written on an object in this namespace, where that tenant can read it."""
    return Cause(cause.reason, Visibility(frozenset([namespace])).message_of(cause)) if cause.mentions else cause
