"""The real operators: where each one's files are, and how it is started with its webhooks."""

import base64
import os
import shutil
import urllib.request
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import trustme
import yaml

from tests.support.control_plane import free_port, running, write_kubeconfig
from tests.support.kube import eventually
from tests.support.webhook import put

# Where controller-runtime looks for a webhook's certificate, below the folder for temporary files.
_CERTIFICATES = "k8s-webhook-server/serving-certs"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# KubeRay asks each cluster's dashboard about its job, and is sent here by HTTP_PROXY.
DASHBOARD_PORT = 8265


@dataclass(frozen=True)
class Operator:
    # Of its program in bin/, and of its source in src/.
    name: str
    # Globs within its source.
    crds: str
    webhooks: str = ""
    # What its installation calls its webhook configurations. Mutating ones are called in the order of their names.
    configuration: str = ""
    # Its installation sends it only the pods that have this label.
    pod_label: str = ""
    # Gives the arguments of each of its processes, from its folder and its webhook's port.
    arguments: Callable[[Path, int], list[list[str]]] = field(kw_only=True)
    port: int = 0
    # As `namespace/name`, of a Secret that it needs its certificate in.
    secret: str = ""
    # It reads /tmp whatever TMPDIR says.
    needs_own_tmp: bool = False


def _configured(api_version, **settings):
    def arguments(folder, port):
        config = {
            "apiVersion": api_version,
            "kind": "Configuration",
            "leaderElection": {"leaderElect": False},
            "webhook": {"host": "127.0.0.1", "port": port},
            "metrics": {"bindAddress": "0"},
            "health": {"healthProbeBindAddress": "0"},
            **settings,
        }
        if "internalCertManagement" in settings:
            config["webhook"]["certDir"] = str(folder / _CERTIFICATES)
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        return [["--config=config.yaml"]]

    return arguments


def _mpi(*more):
    arguments = ["--kubeConfig=kubeconfig", "--lock-namespace=default", "--kube-api-qps=100", *more]
    return Operator("mpi-operator", "manifests/base/*_mpijobs.yaml", arguments=lambda folder, port: [arguments])


JOB_SET = Operator(
    "jobset",
    "config/components/crd/bases/*.yaml",
    "config/components/webhook/manifests.yaml",
    "jobset",
    "jobset.sigs.k8s.io/jobset-name",
    arguments=_configured("config.jobset.x-k8s.io/v1alpha1", internalCertManagement={"enable": False}),
)
LWS = Operator(
    "lws",
    "config/crd/bases/*.yaml",
    "config/webhook/manifests.yaml",
    "lws",
    "leaderworkerset.sigs.k8s.io/name",
    arguments=_configured("config.lws.x-k8s.io/v1alpha1", internalCertManagement={"enable": False}),
)
TRAINER = Operator(
    "trainer",
    "manifests/base/crds/trainer.*.yaml",
    "manifests/base/webhook/manifests.yaml",
    "defaulter.trainer.kubeflow.org",
    arguments=_configured("config.trainer.kubeflow.org/v1alpha1", certManagement={"enable": False}),
)
TRAINING = Operator(
    "training-operator",
    "manifests/base/crds/kubeflow.org_*.yaml",
    "manifests/base/webhook/manifests.yaml",
    # Under its usual name, the operator would replace the certificate authority with one of its own.
    "training-operator",
    arguments=lambda folder, port: [
        ["--metrics-bind-address=0", "--health-probe-bind-address=0", f"--webhook-server-port={port}"]
    ],
    secret="kubeflow/training-operator-webhook-cert",
    needs_own_tmp=True,
)
MPI, MPI_WITH_VOLCANO = _mpi(), _mpi("--gang-scheduling=volcano")
KUBERAY = Operator(
    "kuberay",
    "ray-operator/config/crd/bases/*.yaml",
    "ray-operator/config/webhook/manifests.yaml",
    "kuberay",
    arguments=lambda folder, port: [
        ["--metrics-addr=0", "--health-probe-bind-address=0", "--enable-leader-election=false"]
    ],
    port=9443,
)
SPARK = Operator(
    "spark-operator",
    "config/crd/bases/*.yaml",
    "config/webhook/manifests.yaml",
    "spark-operator-webhook",
    "sparkoperator.k8s.io/launched-by-spark-operator",
    arguments=lambda folder, port: [
        ["controller", "start", "--namespaces=default", "--health-probe-bind-address=0"],
        [
            "webhook",
            "start",
            "--namespaces=default",
            "--health-probe-bind-address=0",
            f"--webhook-port={port}",
            "--webhook-cert-dir=written",
            "--enable-cert-manager",
        ],
    ],
    secret="spark-operator/spark-operator-webhook-certs",
)


class Installation:
    """One operator in one cluster. `home` has the programs in bin/, their sources in src/, and Spark in spark/."""

    def __init__(self, operator, home, plane):
        self._operator, self._home, self._plane = operator, home, plane
        self._source = home / "src" / operator.name
        self._port = operator.port or free_port()
        self._folder = plane.directory / operator.name
        self._processes = []
        self.log = plane.directory / f"{operator.name}.log"

    async def prepare(self, kube):
        """Create its CRDs, and the files and the Secret that it needs to start."""
        crds = [each for path in sorted(self._source.glob(self._operator.crds)) for each in _documents(path)]
        assert crds, f"{self._source} has no {self._operator.crds}"
        await install_crds(kube, crds)
        issued = self._plane.authority.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA)
        files = {
            "ca.crt": self._plane.ca.read_bytes(),
            "tls.crt": issued.cert_chain_pems[0].bytes(),
            "tls.key": issued.private_key_pem.bytes(),
        }
        (self._folder / _CERTIFICATES).mkdir(parents=True)
        for name, content in files.items():
            (self._folder / _CERTIFICATES / name).write_bytes(content)
        shutil.copy(self._plane.ca, self._folder / "ca.pem")
        seen = Path("/tmp") if self._operator.needs_own_tmp else self._folder
        write_kubeconfig(self._folder / "kubeconfig", self._plane.url, self._plane.admin_token, seen / "ca.pem")
        if self._operator.secret:
            namespace, name = self._operator.secret.split("/")
            data = {key: base64.b64encode(content).decode() for key, content in files.items()}
            await kube.create(
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}},
                {
                    "apiVersion": "v1",
                    "kind": "Secret",
                    "metadata": {"name": name, "namespace": namespace},
                    "data": data,
                },
            )

    def start(self, stack):
        for arguments in self._operator.arguments(self._folder, self._port):
            self._processes.append(stack.enter_context(self._running(arguments)))

    async def register_webhooks(self, kube):
        """Apply its own webhook configurations with our address, once it answers on each of their paths."""
        for configuration in _documents(self._source / self._operator.webhooks) if self._operator.webhooks else ():
            configuration["metadata"] = {"name": self._operator.configuration}
            for webhook in configuration["webhooks"]:
                url = f"https://127.0.0.1:{self._port}{webhook['clientConfig']['service']['path']}"
                await eventually(lambda url=url: self._serves(url), seconds=120, every=0.2)
                authority = base64.b64encode(self._plane.ca.read_bytes()).decode()
                webhook["clientConfig"] = {"url": url, "caBundle": authority}
                if webhook["rules"][0]["resources"] == ["pods"]:
                    wanted = {"key": self._operator.pod_label, "operator": "Exists"}
                    webhook["objectSelector"] = {"matchExpressions": [wanted]}
            await put(kube, configuration)

    def check_alive(self):
        assert all(each.poll() is None for each in self._processes), self.log.read_text()[-3000:]

    @contextmanager
    def _running(self, arguments):
        host, port = self._plane.url.removeprefix("https://").split(":")
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._folder),
            "TMPDIR": "/tmp" if self._operator.needs_own_tmp else str(self._folder),
            "KUBECONFIG": "kubeconfig",
            # For KubeRay.
            "ENABLE_WEBHOOKS": "true",
            "HTTP_PROXY": f"http://127.0.0.1:{DASHBOARD_PORT}" if self._operator.name == KUBERAY.name else "",
            # For spark-submit, which starts sooner without the optimising compiler.
            "KUBERNETES_SERVICE_HOST": host,
            "KUBERNETES_SERVICE_PORT": port,
            "SPARK_HOME": str(self._home / "spark"),
            "SPARK_LOCAL_IP": "127.0.0.1",
            "SPARK_LOCAL_HOSTNAME": "localhost",
            "JAVA_TOOL_OPTIONS": f"-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Djava.io.tmpdir={self._folder}",
        }
        command = [self._home / "bin" / self._operator.name, *arguments]
        if self._operator.needs_own_tmp:
            # The program is opened first, since it may itself be in /tmp.
            script = 'exec 3<"$0" && mount --bind . /tmp && exec /proc/self/fd/3 "$@"'
            command = ["unshare", "--mount", "sh", "-c", script, *command]
        with running(command, self.log, env=env, cwd=self._folder) as process:
            yield process

    async def _serves(self, url):
        self.check_alive()
        return _answers(url, self._plane.tls)


async def install_crds(kube, crds):
    for crd in crds:
        await put(kube, crd)

    async def discovered():
        """An operator exits if it does not find its kinds here, which can be later than they are served."""
        accept = {"Accept": "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"}
        async with kube.session.get("/apis", headers=accept) as response:
            groups = (await response.json())["items"]
        known = {
            f"{resource['resource']}.{group['metadata']['name']}"
            for group in groups
            for version in group["versions"]
            for resource in version.get("resources", ())
        }
        return known >= {crd["metadata"]["name"] for crd in crds}

    await eventually(discovered, seconds=60, every=0.2)


def _answers(url, tls):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    try:
        with opener.open(url, data=b"", timeout=5):
            return True
    except OSError:
        return False


def _documents(path):
    return [each for each in yaml.load_all(path.read_text(), _LOADER) if each]
