import os
import signal
import time

import numpy as np
import pytest

import safeagent as sa

distributed = pytest.importorskip("distributed")


def test_a_worker_killed_in_mid_run_changes_nothing(tmp_path):
    options = {"trials": 1_500, "runs": 20, "shield": False, "seed": 3}
    expected = sa.train("pendulum-mixed", **options)
    cluster = distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, local_directory=tmp_path
    )
    with cluster, distributed.Client(cluster) as client:
        (first,) = client.run(os.getpid).values()
        killed = []

        def kill_once(share):
            """One group of runs has been heard from, and the cluster's only worker is busy with the other."""
            if not killed and share < 1:
                time.sleep(0.05)
                os.kill(first, signal.SIGKILL)
                killed.append(share)

        found = sa.train("pendulum-mixed", executor=client.get_executor(), progress=kill_once, **options)
        assert killed and first not in client.run(os.getpid).values()
    for name, array in expected.arrays.items():
        assert np.array_equal(array, found.arrays[name]), name
