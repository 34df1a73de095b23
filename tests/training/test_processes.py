import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from training import job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface and signals")


def python(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True, timeout=300
    )


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # --multi_gpu selects the launcher that starts several processes. With no GPU in sight they use gloo.
    launch = f"--multi_gpu --num_processes 2 --num_machines 1 --main_process_ip 127.0.0.1 --main_process_port {port}"
    done = python("accelerate.commands.launch", *launch.split(), "-m", "training.job", "together", folder)
    assert done.returncode == 0, done.stderr
    return [load_file(folder / f"{rank}.safetensors") for rank in range(2)]


def test_two_processes_equal_one_also_when_an_exit_gets_no_gradient(ranks):
    for case, alone in job.shared_runs().items():
        assert torch.equal(ranks[0][case], ranks[1][case])
        torch.testing.assert_close(ranks[0][case], alone, atol=1e-5, rtol=0)


def test_one_process_of_a_job_can_train_alone(ranks):
    torch.testing.assert_close(ranks[1]["local"], job.shared_runs()["tensors"])


def test_two_processes_resume_exactly_without_a_shared_disk(ranks):
    assert all(torch.equal(rank["resumed"], ranks[0]["unbroken"]) for rank in ranks)


def test_a_killed_run_resumes_to_the_unbroken_one(tmp_path):
    assert python("training.job", "killed", tmp_path).returncode == -signal.SIGKILL
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 1
    assert torch.equal(job.noisy(tmp_path), job.noisy(None))
