"""`moorage plugins`: lists the installed plugins."""

from pathlib import Path

import msgspec

from moorage.adapters.cli.printing.tables import print_json, print_table
from moorage.adapters.registry import installed, load_registry, reading_config


class _Listing(msgspec.Struct):
    """One plugin's row, or its object in the JSON."""

    name: str
    package: str
    enabled: bool = False
    contributes: list[str] = []
    weight: int | None = None
    settings: dict[str, object] = {}
    summary: str = ""


def list_plugins(config_path: Path | None, output: str) -> None:
    with reading_config(config_path) as config:
        registry = load_registry(config)
        policy = registry.build(registry.resolve(config))
    points, enabled = installed(), {plugin.name: plugin for plugin in policy.record.plugins}
    weights = {plugin: scorer.weight for plugin, scorer in policy.scorers}
    listings = []
    for name in dict.fromkeys([*registry.ordered(config), *sorted(points)]):
        package = points[name].dist
        listing = _Listing(name, f"{package.name} {package.version}" if package else "", weight=weights.get(name))
        if name in registry:
            listing.contributes, listing.summary = registry.hooks(name), registry.summary(name)
        if name in enabled:
            listing.enabled, listing.settings = True, dict(enabled[name].settings)
        listings.append(listing)
    if output == "json":
        print_json(listings)
        return
    rows = (
        [
            each.name,
            "yes" if each.enabled else "no",
            "-" if each.weight is None else str(each.weight),
            each.package,
            each.summary,
        ]
        for each in listings
    )
    print_table("Plugins", ["NAME", "ENABLED", "WEIGHT", "PACKAGE", "DOES"], rows)
