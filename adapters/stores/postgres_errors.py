"""The PostgreSQL failures that the store handles. They are here because psycopg is optional."""

from moorage.core.ports import LogError


class BlockedError(LogError):
    """Another session holds a lock."""


class DuplicateError(LogError):
    """What was to be made is there already."""
