import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "data_parallel.py"


def launch(folder, steps, processes, devices_each):
    """The final loss that each process reports."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices_each)}
    command = [
        sys.executable,
        SCRIPT,
        folder,
        f"--steps={steps}",
        f"--port={port}",
        f"--processes={processes}",
    ]
    workers = [
        subprocess.Popen([*command, f"--process={i}"], env=env, stdout=subprocess.PIPE, text=True)
        for i in range(processes)
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0] * processes
    return [float(output.split()[-1]) for output in outputs]


def test_two_processes_train_and_resume_on_another_device_count(tmp_path):
    first, second = launch(tmp_path / "split", steps=10, processes=2, devices_each=2)
    (resumed,) = launch(tmp_path / "split", steps=20, processes=1, devices_each=2)
    (uninterrupted,) = launch(tmp_path / "whole", steps=20, processes=1, devices_each=1)
    assert first == second > resumed
    assert resumed == pytest.approx(uninterrupted, rel=1e-4)
    assert (tmp_path / "split" / "10").is_dir()
