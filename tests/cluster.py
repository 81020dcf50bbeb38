"""A real Dask scheduler on loopback, with workers that are processes."""

import subprocess
import sys
import time
from contextlib import contextmanager
from typing import NamedTuple

import distributed


class Cluster(NamedTuple):
    address: str
    workers: list[subprocess.Popen]


@contextmanager
def running_cluster(directory, count=2):
    """Its workers have no nanny, which would start a killed one again."""
    quiet = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with distributed.LocalCluster(n_workers=0, host="127.0.0.1", protocol="tcp", **quiet) as cluster:
        words = ["--no-nanny", "--no-dashboard", "--nthreads=1", "--host=127.0.0.1", f"--local-directory={directory}"]
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, *words]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(count)]
        try:
            deadline = time.monotonic() + 120
            while len(cluster.scheduler.workers) < count:
                assert time.monotonic() < deadline
                time.sleep(0.02)
            yield Cluster(cluster.scheduler_address, workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
