"""Those who use the cluster: an administrator with Helm and kubectl, and a researcher with `moorage`."""

import json
import os
import subprocess
from contextlib import contextmanager

import yaml

from tests.node.cluster import PATIENCE_SECONDS
from tests.node.images import REPOSITORY
from tests.node.namespaces import run
from tests.node.programs import node_programs
from tests.support.helm import helm_program
from tests.support.process import PROGRAM

NAMESPACE = "moorage-system"
# The machine may have only two cores, and the chart asks for one for each replica.
_SMALL = {"resources": {"requests": {"cpu": "100m", "memory": "200Mi"}}}


class Person:
    def __init__(self, cluster, kubeconfig):
        self._cluster = cluster
        # None of the variables of whoever runs the tests, and a home for kubectl's and Helm's caches.
        self._env = {"PATH": os.defpath, "HOME": str(cluster.directory), "KUBECONFIG": str(kubeconfig), "USER": "ada"}

    def kubectl(self, *arguments, **options):
        return run(node_programs()["kubectl"], *arguments, env=self._env, **options)

    def apply(self, *objects):
        return self.kubectl("apply", "--filename=-", input=yaml.safe_dump_all(objects))

    def create(self, *objects):
        return self.kubectl("create", "--filename=-", input=yaml.safe_dump_all(objects))

    def moorage(self, *arguments):
        return run(PROGRAM, *arguments, env=self._env, timeout=PATIENCE_SECONDS)

    def shell(self, script, **options):
        return run("bash", "-ec", script, env=self._env, timeout=2 * PATIENCE_SECONDS, **options)

    def try_moorage(self, *arguments):
        """Return the finished process, whatever its exit status."""
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": PATIENCE_SECONDS}
        return subprocess.run([PROGRAM, *map(str, arguments)], env=self._env, **options)

    def explain(self, job):
        """Ask until it is answered, since a replica may refuse while it is busy or the leader changes."""
        return self._cluster.until(f"{job} is explained", lambda: self.try_moorage("explain", job).stdout)

    @contextmanager
    def moorage_started(self, *arguments, **streams):
        with subprocess.Popen([PROGRAM, *arguments], env=self._env, **streams) as process:
            try:
                yield process
            finally:
                process.kill()


class Administrator(Person):
    def __init__(self, cluster):
        super().__init__(cluster, cluster.kubeconfig)

    def helm(self, *arguments, **options):
        return run(helm_program(), *arguments, f"--namespace={NAMESPACE}", env=self._env, **options)

    def install(self, version, **values):
        """Install or upgrade the chart, and wait until only the new replicas are left."""
        values |= _SMALL | {"image": {"repository": REPOSITORY, "tag": version.tag}}
        options = ["--install", "--create-namespace", "--wait", f"--timeout={2 * PATIENCE_SECONDS}s", "--values=-"]
        self.helm("upgrade", "moorage", version.chart, *options, input=json.dumps(values))

        def images():
            return [pod["spec"]["containers"][0]["image"] for pod in self.replicas()]

        self._cluster.until("two replicas are left", lambda: images() == [f"{REPOSITORY}:{version.tag}"] * 2)

    def replicas(self):
        return self._cluster.get(f"/api/v1/namespaces/{NAMESPACE}/pods")["items"]

    def survey(self):
        """Describe the cluster, for the report of a failure."""
        commands = [
            ["get", "nodes,jobs,pods", "--all-namespaces", "--output=wide"],
            ["events", "--all-namespaces"],
            ["logs", f"--namespace={NAMESPACE}", "--selector=app.kubernetes.io/name=moorage", "--prefix", "--tail=40"],
        ]
        parts = []
        for arguments in commands:
            try:
                parts.append("\n".join(self.kubectl(*arguments, "--request-timeout=20s").splitlines()[-80:]))
            except RuntimeError as error:
                parts.append(str(error))
        return "\n\n".join(parts)

    def researcher(self):
        """Return somebody with the rights of the chart's role for submitters in `default`, and no others."""
        self.kubectl("create", "rolebinding", "ada", "--clusterrole=moorage-submitter", "--user=ada")
        kubeconfig = self._cluster.directory / "ada.yaml"
        kubeconfig.write_text(self._cluster.kubeconfig.read_text().replace("    token:", "    as: ada\n    token:"))
        return Person(self._cluster, kubeconfig)
