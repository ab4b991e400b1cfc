"""Reads the command line of a system that is to be replaced."""

from collections.abc import Callable, Mapping


def changed_flags(flag: Callable[[str], list[str]], defaults: Mapping[str, str]) -> dict[str, str]:
    """Return those of these flags that have another value than their default, as `--name`.

    No plugin has a setting of such a name, so among a `Takeover`'s settings each is reported as lost.
    """
    return {f"--{name}": given for name, usual in defaults.items() for given in flag(name) if given != usual}
