import os
import subprocess
import sys

import numpy as np
import onnx.parser
import pytest

from haltwise.inference.cores import core_limit, physical_cores
from haltwise.inference.errors import HaltwiseError
from haltwise.inference.session import Session

DOUBLING = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20]>
    doubling (int64[rows] ids) => (int64[rows] twice) { twice = Add(ids, ids) }
""").SerializeToString()


def test_a_file_runs_without_torch_and_onnx(tmp_path):
    (tmp_path / "model.onnx").write_bytes(DOUBLING)
    code = """
import sys, pathlib, numpy, haltwise
from haltwise.inference.session import Session
print(Session(pathlib.Path(sys.argv[1]), threads=1)({"ids": numpy.arange(3)})[0], {"torch", "onnx"} & set(sys.modules))
"""
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.onnx"], text=True)
    assert printed.strip() == "[0 2 4] set()"


def test_narrow_integers_are_widened_and_floats_are_refused():
    session = Session(DOUBLING, threads=1)
    assert session({"ids": np.array([2**30], np.int32)})[0].tolist() == [2**31]
    with pytest.raises(HaltwiseError, match=r"takes .*int64.* failed on .*float32"):
        session({"ids": np.array([1.5], np.float32)})


def test_a_damaged_file_is_refused():
    with pytest.raises(HaltwiseError, match="cannot load the model"):
        Session(DOUBLING[:20])


def test_telemetry_is_off_so_no_identifier_is_stored(tmp_path):
    code = "import haltwise.runtimes.onnx, haltwise.inference.session as s, sys; s.Session(sys.stdin.buffer.read())"
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "SYSTEMROOT") if name in os.environ}
    subprocess.run([sys.executable, "-c", code], input=DOUBLING, env=environment | {"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("allowed", "groups", "files", "expected"),
    [
        (64, "0::/", {"cpu.max": "max 100000"}, None),
        (3, "0::/", {}, 3),
        (64, "0::/", {"cpu.max": "150000 100000"}, 2),
        (64, "0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        (
            8,
            "3:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50", "cpu,cpuacct/cpu.cfs_period_us": "99"},
            1,
        ),
        (64, "3:cpu:/\n4:memory:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_cores_follow_affinity_and_quotas(allowed, groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    for name, content in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": c for n, c in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert core_limit(tmp_path) == expected


def test_hyperthreads_are_not_cores(tmp_path):
    assert physical_cores(tmp_path) == 0
    for cpu, siblings in enumerate(["0,2", "1,3", "0,2", "1,3"]):
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(siblings)
    assert physical_cores(tmp_path) == 2


@pytest.mark.parametrize(("asked", "limit", "expected"), [(0, None, 3), (0, 2, 2), (1, 2, 1), (8, 2, 2)])
def test_a_session_keeps_to_the_cores_that_it_may_use(asked, limit, expected, monkeypatch):
    monkeypatch.setattr("haltwise.inference.session.core_limit", lambda: limit)
    monkeypatch.setattr("haltwise.inference.session.physical_cores", lambda: 3)
    assert Session(DOUBLING, asked).runtime.get_session_options().intra_op_num_threads == expected
