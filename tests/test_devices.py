"""Sharded models, progress bars and resuming."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmdp
from jaxmdp import MDP, Status
from tests import models, reference
from tests.reference import relative_error

ROOT = Path(__file__).parent.parent
PATIENCE = 600  # seconds before a process counts as stuck


def run_together(num_devices, *commands):
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(num_devices),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # halves the time to compile
    }
    options = {"cwd": ROOT, "env": environment, "stderr": subprocess.PIPE, "text": True}
    script = [sys.executable, "-m", "tests.on_devices"]
    processes = [subprocess.Popen([*script, *command], **options) for command in commands]
    try:
        for process in processes:
            _, errors = process.communicate(timeout=PATIENCE)
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_four_devices_give_the_answers_of_one():
    run_together(4, [])


@pytest.mark.slow
def test_two_processes_give_the_answers_of_one():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    run_together(2, *([address, process] for process in "01"))


def test_a_stopped_solve_resumes_from_saved_values(rng, tmp_path):
    transition, reward = models.slow_mixing(rng, 4, 2)
    mdp = MDP(transition, reward, 0.99)

    def solve(start, limit=None):
        return jaxmdp.solve(mdp, method="value_iteration", warm_start=start, max_iterations=limit)

    needed = int(solve(np.zeros(4)).iterations)
    stopped = solve(np.zeros(4), 3 * needed // 4)
    assert stopped.status == Status.MAX_ITERATIONS
    np.save(tmp_path / "values.npy", stopped.values)
    resumed = solve(np.load(tmp_path / "values.npy"))
    assert resumed.converged
    assert resumed.iterations < needed // 3
    assert relative_error(resumed.values, reference.optimum(transition, reward, 0.99)) <= 1e-5


def test_a_batch_shows_one_bar_that_only_rises(rng, capsys):
    pytest.importorskip("tqdm")
    transition, reward = models.assorted(rng, 4, 2, np.float32, each=1)
    mdps = MDP(transition, reward, 0.99)
    solution = jaxmdp.solve(mdps, method="value_iteration", progress=True)
    assert solution.converged.all()
    for values, *model in zip(solution.values, transition, reward, strict=True):
        assert relative_error(values, reference.optimum(*model, 0.99)) <= 1e-5
    jax.effects_barrier()
    shown = [int(share) for share in re.findall(r"(\d+)%", capsys.readouterr().err)]
    assert shown == sorted(shown)
    assert len(set(shown)) > 4
    assert shown[-1] == 100

    stopped = jaxmdp.solve(mdps, method="value_iteration", max_iterations=7, progress=True)
    assert stopped.iterations.max() == 7
    assert (stopped.status == Status.MAX_ITERATIONS.value).any()
