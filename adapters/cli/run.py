"""`moorage run`: builds the controller from its adapters, and runs it until a signal stops it."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop
from aiohttp import web

from moorage.adapters.health import add_health
from moorage.adapters.kubernetes.client import Client, connect
from moorage.adapters.kubernetes.executor import KubernetesExecutor
from moorage.adapters.kubernetes.fence import WriteFence
from moorage.adapters.kubernetes.lease import Lease
from moorage.adapters.kubernetes.suspended import SuspendedJobs
from moorage.adapters.kubernetes.watcher import KubernetesWatcher
from moorage.adapters.listening import listening
from moorage.adapters.memory import keep_trimming
from moorage.adapters.registry import load_policy, without_systems
from moorage.adapters.stores.sqlite_copy import CopyableStore
from moorage.adapters.telemetry import Telemetry, log_as_json
from moorage.core.config import LogConfig
from moorage.core.control.controller import Dependencies, Replica
from moorage.core.control.log_writer import LogWriter
from moorage.core.errors import MoorageError
from moorage.core.model.objects import NAMESPACE
from moorage.core.policy import Policy
from moorage.core.ports import EventStore, Watcher
from moorage.core.state.cluster import ClusterState

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# An OIDC token lists its user's groups.
_LONGEST_HEADER = 2**15


@dataclass(frozen=True)
class Options:
    """The command's flags."""

    kubeconfig: Path | None
    data_dir: Path | None
    listen: tuple[str, int] | None
    webhook: tuple[str, int] | None
    api: tuple[str, int] | None
    config: Path | None
    serve: tuple[str, ...]
    delegate: tuple[str, ...]
    node_selector: str
    shard: str
    shadow: bool
    leader_elect: bool
    lease_namespace: str
    lease_duration: int
    postgres: str | None
    log_level: str

    @property
    def name(self) -> str:
        """The name of its Lease, and of its log in a database."""
        return f"moorage-{self.shard}" if self.shard else "moorage"


def run(options: Options) -> None:
    log_as_json(options.log_level)
    config, policy = load_policy(
        options.config, options.node_selector, serve=options.serve, delegate=options.delegate, shard=options.shard
    )
    with ExitStack() as stack:
        data_dir = options.data_dir or Path(stack.enter_context(TemporaryDirectory(prefix="moorage-")))
        log_writer = LogWriter(stack.enter_context(_store(options, data_dir, config.log)), policy)
        facts = {"version": policy.record.version, "policy": policy.fingerprint, "dataDir": str(data_dir)}
        log.info("starting", extra=facts | {"shadow": options.shadow, "shard": options.shard})
        try:
            uvloop.run(_serve(options, policy, log_writer, data_dir))
        except* MoorageError as failed:
            raise _first_error(failed) from None
    log.info("stopped")


def _store(options: Options, data_dir: Path, limits: LogConfig) -> AbstractContextManager[EventStore]:
    if not options.postgres:
        return CopyableStore.for_writing(data_dir, limits)
    from moorage.adapters.stores.postgres import PostgresStore

    # The webhook's key is still loaded through a temporary file in the data directory.
    with suppress(OSError):
        data_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
    return PostgresStore.for_writing(options.postgres, options.name, limits)


def _first_error(error: BaseException) -> BaseException:
    """Return the first leaf of nested exception groups."""
    return _first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _serve(options: Options, policy: Policy, log_writer: LogWriter, data_dir: Path) -> None:
    """Connect to the cluster, start the servers that the flags ask for, and run the replica."""
    stop = asyncio.Event()
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with AsyncExitStack() as stack:
        client = writer = await stack.enter_async_context(connect(options.kubeconfig))
        lease = None
        if options.leader_elect:
            fence = WriteFence()
            stack.callback(fence.abort)
            writer = await stack.enter_async_context(client.fenced(fence))
            lease = Lease(client, fence, options.lease_namespace, options.name, options.lease_duration)
        suspended = SuspendedJobs()
        watcher = KubernetesWatcher(client, suspended)

        def next_watcher(seen: ClusterState | None) -> Watcher:
            nonlocal watcher
            return (watcher := watcher.successor(seen))

        telemetry = Telemetry(policy.record, lambda: replica.status(), scraped=options.listen is not None)
        dependencies = Dependencies(
            watcher=next_watcher,
            executor=None if options.shadow else partial(KubernetesExecutor, writer, suspended),
            without=lambda live: telemetry.timed(without_systems(live, policy)),
            election=lease,
            listener=telemetry,
            api_errors=client.failures,
        )
        replica: Replica = Replica(telemetry.timed(policy), log_writer, dependencies)
        await stack.enter_async_context(telemetry.exporting())
        webhook_is_ready = log_copy_is_ready = None
        if options.webhook:
            from moorage.adapters.webhook.server import serving_webhooks

            webhooks = serving_webhooks(*options.webhook, client, policy, data_dir)
            webhook_is_ready = await stack.enter_async_context(webhooks)
        app = web.Application(handler_args={"max_field_size": _LONGEST_HEADER})
        if options.listen or options.api:
            queries = _serving_queries(options, app, client, lease, replica, log_writer, data_dir, policy)
            log_copy_is_ready = await stack.enter_async_context(queries)
        if options.listen:
            add_health(app, replica.unsynced_kinds, webhook_is_ready, log_copy_is_ready, telemetry.scrape)
            log.info("listening", extra=await stack.enter_async_context(listening(app, *options.listen)))
        log.info("connecting", extra={"server": client.host, **({"identity": lease.identity} if lease else {})})
        stack.callback(asyncio.create_task(keep_trimming()).cancel)
        gc.freeze()
        gc.enable()
        await replica.run(stop)


@asynccontextmanager
async def _serving_queries(
    options: Options,
    app: web.Application,
    client: Client,
    lease: Lease | None,
    replica: Replica,
    log_writer: LogWriter,
    data_dir: Path,
    policy: Policy,
) -> AsyncIterator[Callable[[], bool] | None]:
    """Start the query worker, add the dashboard and the API to `--listen`'s application, and serve `--api`.

    It yields the readiness of the log's copy, if there is one.
    """
    from moorage.adapters.http.access import is_private, open_to_this_machine
    from moorage.adapters.http.api import add_api
    from moorage.adapters.http.authz import Authorizer, ReviewClient
    from moorage.adapters.http.page import add_page
    from moorage.adapters.http.routing import ReplicaRouter
    from moorage.adapters.query_worker.client import query_worker
    from moorage.adapters.query_worker.wire import LogAddress

    if options.postgres:
        address = LogAddress(postgres=options.postgres, name=options.name)
    else:
        address = LogAddress(data_dir=str(data_dir))
    hosts = [host for host, _ in filter(None, (options.listen, options.api, options.webhook))]
    authorizer = Authorizer(ReviewClient(client), lambda: replica.status().state.objects(NAMESPACE.id))
    async with AsyncExitStack() as stack:
        worker = await stack.enter_async_context(query_worker(address))
        router = ReplicaRouter(worker.ask, lambda: replica.status().log_failing)
        add_page(app)
        add_api(app, router.ask, open_to_this_machine if is_private(hosts) else authorizer.by_token)
        log_copy_is_ready = None
        if options.api:
            from moorage.adapters.http.aggregated import OwnLog, serving_api

            # A log in a database has the leader's decisions, whoever reads it.
            store = log_writer.storage
            own_log = OwnLog(store, log_writer, lease) if lease and isinstance(store, CopyableStore) else None
            api = serving_api(options.api, client, authorizer, router, own_log, data_dir, policy.subresources)
            log_copy_is_ready = await stack.enter_async_context(api)
        yield log_copy_is_ready
