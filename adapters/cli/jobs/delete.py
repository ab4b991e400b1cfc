"""`moorage delete`."""

from collections.abc import Sequence

import click

from moorage.adapters.cli.jobs.lookup import NoSuchJobError, Target, find, mode_of, resource_of
from moorage.adapters.cli.printing.text import complain
from moorage.adapters.remote.cluster import Cluster, connection_of, delete


def delete_jobs(cluster: Cluster, namespace: str, targets: Sequence[Target], cascade: str, dry_run: str) -> bool:
    """Delete those that exist, and return whether all did."""
    all_found = True
    options = {"dryRun": ["All"]} if dry_run == "server" else {}
    remark = {"none": "", "client": " (dry run)", "server": " (server dry run)"}[dry_run]
    for target in targets:
        try:
            root = find(cluster, namespace, target, guess=False).whole("`moorage scancel` cancels elements")
        except NoSuchJobError as error:
            complain(str(error))
            all_found = False
            continue
        if dry_run != "client":
            delete(connection_of(cluster), root, cascade.title(), **options)
        click.echo(f"{resource_of(mode_of(root))}/{root['metadata']['name']} deleted{remark}")
    return all_found
