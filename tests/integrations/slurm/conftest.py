import shlex
import textwrap
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest

from moorage.adapters.remote import Files
from moorage.integrations.kjob import Builder
from tests.support.pods import Pods


@pytest.fixture
def job(tmp_path):
    """Return the pods, not yet started, of a job with this script."""
    with ExitStack() as stack:

        def job(body, options="", arguments=(), *, environment=None, change=lambda builder: builder, path=None):
            script = body if isinstance(body, bytes) else "#!/bin/bash\n" + textwrap.dedent(body)
            builder = Builder(
                Files(), datetime.now(UTC), environment={"USER": "ada", **(environment or {})}, note=print
            )
            builder = builder.mode("Slurm").image("any").job_id(700).skip_local_queue_validation()
            builder = builder.script(script, arguments, name="run.sh").sbatch_options(*shlex.split(options))
            # So that a line which sbatch would refuse reaches the pod.
            builder = builder.ignore_unknown()
            root, children = change(builder).build()
            pods = Pods([root, *children], tmp_path, path)
            stack.callback(pods.stop)
            return pods

        yield job
