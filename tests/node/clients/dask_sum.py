"""A researcher's program that uses dask-jobqueue. Its argument is the address at which workers reach it."""

import json
import os
import sys

from dask_jobqueue import SLURMCluster
from distributed import Client

if __name__ == "__main__":
    listening = {"host": sys.argv[1], "dashboard_address": f"{sys.argv[1]}:0"}
    with SLURMCluster(cores=1, memory="1GB", scheduler_options=listening) as cluster, Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        total = client.submit(sum, client.map(lambda number: number**2, range(10))).result()
        print(json.dumps([total, sorted(client.run(lambda: os.environ["SLURM_JOB_ID"]).values())]))
