import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from training import job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface and signals")


def launch(folder):
    """`accelerate launch`, in a fork of this process: a new interpreter would import torch once more."""
    from accelerate.commands.launch import main

    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    os.chdir(Path(__file__).parents[1])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # --multi_gpu selects the launcher that starts several processes. With no GPU in sight they use gloo.
    options = f"--multi_gpu --num_processes 2 --num_machines 1 --main_process_ip 127.0.0.1 --main_process_port {port}"
    sys.argv = ["accelerate-launch", *options.split(), "-m", "training.job", str(folder)]
    main()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("job")


@pytest.fixture(scope="module")
def ranks(folder):
    launcher = multiprocessing.get_context("fork").Process(target=launch, args=[folder])
    launcher.start()
    launcher.join(300)
    launcher.terminate()
    assert launcher.exitcode == 0
    return [load_file(folder / f"{rank}.safetensors") for rank in range(2)]


def test_two_processes_equal_one_also_when_an_exit_gets_no_gradient(ranks):
    for case, alone in job.shared_runs().items():
        assert torch.equal(ranks[0][case], ranks[1][case])
        torch.testing.assert_close(ranks[0][case], alone, atol=1e-5, rtol=0)


def test_one_process_of_a_job_can_train_alone(ranks):
    torch.testing.assert_close(ranks[1]["local"], job.shared_runs()["tensors"])


def test_two_processes_resume_exactly_without_a_shared_disk(ranks):
    assert all(torch.equal(rank["resumed"], ranks[0]["unbroken"]) for rank in ranks)


def test_a_killed_run_resumes_to_the_unbroken_one(ranks, folder):
    assert ranks[0]["exit code"] == -signal.SIGKILL
    assert len((folder / "killed" / "log.jsonl").read_text().splitlines()) == 1
    assert torch.equal(job.noisy(folder / "killed"), job.noisy(None))
