"""Tests the wheel as pip installs it, for a user who has neither conda's libraries nor a build."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import DEADLINE_SECONDS, ROOT, assert_mentions
from jobs import endless_job, layer, line_job
from outputs import Output
from sockets import listeners


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """PyTorch stays in the base environment, which saves gigabytes and is the harder case."""
    folder = tmp_path_factory.mktemp("wheel") / "my env"
    (wheel,) = ROOT.glob("dist/gradmesh-*manylinux*.whl")
    make = [sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", folder]
    install = [folder / "bin/python", "-m", "pip", "install", "--quiet", wheel]
    for command in (make, install):
        subprocess.run(command, check=True, timeout=DEADLINE_SECONDS)
    return folder


@pytest.fixture(autouse=True)
def installed(sandbox, venv):
    """The environment is not activated, and the host has variables for another Open MPI."""
    sandbox.programs = venv / "bin"
    ours = ("GRADMESH_", "TMPDIR", "CUDA_VISIBLE_DEVICES", "XDG_CONFIG_HOME")
    kept = {name: value for name, value in sandbox.environment.items() if name.startswith(ours)}
    sandbox.environment = kept | {
        "PATH": os.defpath,
        "XDG_CACHE_HOME": str(sandbox.directory / "user-cache"),
        "OPAL_PREFIX": "/opt/other-mpi",
        "OMPI_PRTERUN": "/opt/other-mpi/bin/prterun",
    }


def test_it_pins_the_torch_that_it_links(run, venv):
    (metadata,) = venv.glob("lib/*/site-packages/gradmesh-*.dist-info/METADATA")
    linked = re.search(r"LibTorch ([\d.]+), CUDA 13", run.cli("--version").stdout)[1]

    assert f"Requires-Dist: torch=={linked}\n" in metadata.read_text()


def test_it_asks_for_all_that_exporting_from_pytorch_needs(venv):
    (metadata,) = venv.glob("lib/*/site-packages/gradmesh-*.dist-info/METADATA")

    assert re.search(r"^Requires-Dist: safetensors[^;\n]*$", metadata.read_text(), re.MULTILINE)


def test_open_mpi_leaves_the_rdma_libraries_of_the_host_to_nccl(sandbox, venv):
    (mpi,) = venv.glob("lib/*/site-packages/gradmesh_programs/lib/libmpi.so.*")
    code = f"""
import ctypes
mpi = ctypes.CDLL({str(mpi)!r})
print([name for name in ["MPI_Init", "ibv_get_device_list", "fi_getinfo"] if hasattr(mpi, name)])
"""

    python = sandbox.start("python", "-c", code)

    assert python.wait() == 0, python.stderr
    assert python.stdout == "['MPI_Init']\n"
    assert not [*mpi.parent.glob("libibverbs*"), *mpi.parent.glob("libfabric*")]


def test_the_demo(run, sandbox):
    demo = run.cli("demo")

    model = sandbox.directory / "gradmesh-demo/model"
    assert len(Output(model).rows_by_rank) == 2
    assert (model / "attempts/2/launcher-0.log").read_text() == ""
    assert 1 <= json.loads(demo.stdout.splitlines()[-1])["score"] <= 5


def test_the_python_quick_start_of_the_readme(sandbox):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]

    python = sandbox.start("python", "-c", code)

    assert python.wait() == 0, python.stderr
    (folder,) = (sandbox.directory / "runs").iterdir()
    losses = Output(folder).losses
    assert losses[-1] < losses[0] / 10


def test_films_on_two_daemons_with_split_tables(cluster):
    data = Path(os.environ.get("GRADMESH_DATA", "none")).resolve()
    if not (data / "movietweetings").is_dir():
        pytest.skip("GRADMESH_DATA does not name a folder with movietweetings")
    cluster.start(workers=2, slots=1)

    job_id = cluster.submit(ROOT / "examples/films/job.yaml", "--wait", env={"GRADMESH_DATA": data})

    output = cluster.output(job_id)
    assert output.evaluation["rmse"] <= 1.62
    for table in ("users/embeddings", "films/embeddings"):
        rows = [shape[0] for _, shape in output.shards(table)]
        assert sum(rows) == len(output.weights[table])
        assert len(rows) == 2
        assert max(rows) - min(rows) <= 1


def test_a_job_loads_only_the_wheel_pytorch_and_glibc(cluster, sandbox, venv, tmp_path):
    job = endless_job(tmp_path)
    # A rank loads oneDNN for its first product that is too large for a row program.
    job["model"]["layers"] = [
        layer("dense", "wide", "x", units=512),
        layer("dense", "deep", "wide", units=512),
        layer("dense", "line", "deep", units=1),
    ]
    job["optimizer"] = {"sgd": {"learning_rate": 1e-3}}
    cluster.start(workers=1, slots=2)
    cluster.wait_for_step(cluster.submit(job, "--ranks", 2))

    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in sandbox.processes())

    loaded = {Path(path) for path in re.findall(r" r-xp [^/\n]*(/.*)", maps)}
    (package,) = venv.resolve().glob("lib/*/site-packages/gradmesh_programs")
    others = {path for path in loaded if not path.is_relative_to(package)}
    pytorch = {path for path in others if re.search(r"-packages/(torch|nvidia)/", str(path))}
    glibc = r"ld-linux.*|lib(c|dl|m|pthread|resolv|rt|util|nss_\w+)(-[\d.]+)?\.so.*"
    assert not [path for path in others - pytorch if not re.fullmatch(glibc, path.name)]
    names = [path.name for path in loaded]
    assert {"libdnnl.so.3", "libtorch_cpu.so"} <= set(names)
    assert "libtorch_cuda.so" not in names
    assert sum("omp.so" in name for name in names) == 1
    assert {address.is_loopback for _, address in listeners(sandbox.processes())} == {True}


def test_the_rank_for_gpus_loads_and_reaches_cuda(sandbox):
    code = "import gradmesh_programs; gradmesh_programs.start('gradmesh-rank-cuda')"

    probe = sandbox.start("python", "-c", code, "probe", env={"LD_BIND_NOW": 1})

    assert probe.wait() == 1
    assert "CUDA 13 cannot start" in probe.stdout, probe.stderr


def test_another_torch_is_refused_by_name(run, tmp_path):
    (tmp_path / "other/torch-2.12.0.dist-info").mkdir(parents=True)
    (tmp_path / "other/torch").mkdir()
    (tmp_path / "other/torch/__init__.py").touch()

    refusal = run.cli("demo", expect=1, env={"PYTHONPATH": tmp_path / "other"}).stderr

    assert_mentions(refusal, "has 2.12.0", "pip install torch==2.11.0")


def test_a_closed_pipe_ends_a_command_as_in_any_other_build(run, sandbox, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)

    check = sandbox.start(
        "gradmesh", "check", sandbox.job_file(line_job(tmp_path, 1)), stdout=writer
    )

    os.close(writer)
    assert check.wait() == 128 + signal.SIGPIPE
