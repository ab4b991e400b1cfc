import msgspec


class Value(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """An immutable value that may be written to the log.

    Fields are stored by name and defaults are left out. So a new field needs a default, and neither the name nor the
    default of a released field may change.
    """
