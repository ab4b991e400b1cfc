"""A whole cluster of two nodes on this machine, which can reach nothing outside itself."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import permutations

import httpx2

from tests.node.control_plane import SERVICE_RANGE, ControlPlane
from tests.node.namespaces import isolated
from tests.node.worker import Worker

NODES = ["node-1", "node-2"]
# Without DRA they are only a number in each node's status. They make what fits the same on any machine.
GPU, GPUS_PER_NODE = "nvidia.com/gpu", 2
# It is spent only by a test that fails, so it can allow for a very busy machine.
PATIENCE_SECONDS = 180


@contextmanager
def cluster_running(directory, archives, dra=None):
    """Start it with these images on each node. Meanwhile the calling thread is on its network, and on no other."""
    with isolated(directory) as namespaces, namespaces.network_entered():
        namespaces.mount_empty("/run", "/var/lib")
        plane = ControlPlane(namespaces, directory, ["DRAExtendedResource"] if dra else [])
        headers = {"Authorization": f"Bearer {plane.admin_token}"}
        options = {"verify": plane.tls, "trust_env": False, "timeout": PATIENCE_SECONDS}
        with httpx2.Client(base_url=plane.url, headers=headers, **options) as client:
            cluster = Cluster(namespaces, plane, client, directory, dra)
            cluster.start(archives)
            yield cluster


class Cluster:
    def __init__(self, namespaces, plane, client, directory, dra):
        self.namespaces, self.directory, self.kubeconfig = namespaces, directory, plane.admin_kubeconfig
        self._plane, self._client, self._dra = plane, client, dra
        self._workers = [Worker(number, namespaces, plane, directory, dra) for number in range(1, len(NODES) + 1)]

    def start(self, archives):
        plane, workers = self._plane, self._workers
        for worker, other in permutations(workers, 2):
            worker.ip(f"route add {other.pod_range} via {other.address}")
        # The API server reaches webhooks by their Services, through the first node's kube-proxy.
        plane.ip(f"route add {SERVICE_RANGE} via {workers[0].address}")
        plane.ip(*(f"route add {each.pod_range} via {each.address}" for each in workers))
        plane.start_api_server()
        for worker in workers:
            worker.start_containerd()
        self.load(*archives)
        self.until("the API server is ready", lambda: self._answers("/readyz"))
        plane.start_controllers()
        for worker in workers:
            worker.start_kubelet()
        for name in NODES:
            self.until(f"{name} is registered", lambda name=name: self._answers(f"/api/v1/nodes/{name}"))
        if self._dra:
            self._start_dra_drivers()
        else:
            self._state_gpus()
        self.until("the nodes take pods", lambda: all(map(_takes_pods, self.get("/api/v1/nodes")["items"])))
        self.until("pods can be made", lambda: self._answers("/api/v1/namespaces/default/serviceaccounts/default"))

    def load(self, *archives):
        """Put images on every node."""
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda worker: [worker.load(each) for each in archives], self._workers))

    def kill(self, pod):
        """Send SIGKILL to the pod's container, which its kubelet then starts again."""
        (status,) = pod["status"]["containerStatuses"]
        self._workers[NODES.index(pod["spec"]["nodeName"])].kill(status["containerID"].removeprefix("containerd://"))

    def until(self, what, probe, seconds=PATIENCE_SECONDS):
        """Return the probe's first true value."""
        deadline = time.monotonic() + seconds
        while not (value := probe()):
            self.namespaces.check()
            assert time.monotonic() < deadline, f"waited {seconds} s until {what}"
            time.sleep(0.25)
        return value

    def request(self, method, path, **options):
        return self._client.request(method, path, **options)

    def get(self, path, **params):
        return _body(self.request("GET", path, params=params))

    def post(self, path, manifest, **params):
        return _body(self.request("POST", path, json=manifest, params=params))

    def patch(self, path, patch):
        headers = {"Content-Type": "application/merge-patch+json"}
        return _body(self.request("PATCH", path, content=json.dumps(patch), headers=headers))

    def _start_dra_drivers(self):
        for worker in self._workers:
            worker.start_dra_driver()
        slices = "/apis/resource.k8s.io/v1/resourceslices"
        self.until("each node's devices are published", lambda: len(self.get(slices)["items"]) == len(NODES))

    def _state_gpus(self):
        for name in NODES:
            self.patch(f"/api/v1/nodes/{name}/status", {"status": {"capacity": {GPU: str(GPUS_PER_NODE)}}})
        self.until(
            "the nodes offer GPUs",
            lambda: all(GPU in node["status"]["allocatable"] for node in self.get("/api/v1/nodes")["items"]),
        )

    def _answers(self, path):
        try:
            return self.request("GET", path).is_success
        except httpx2.TransportError:
            return False


def _body(response):
    assert response.is_success, f"{response.request.method} {response.url}: {response.text}"
    return response.json()


def _takes_pods(node):
    ready = any((each["type"], each["status"]) == ("Ready", "True") for each in node["status"].get("conditions", ()))
    return ready and not node["spec"].get("taints")
