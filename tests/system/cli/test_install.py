"""What a new user does first: installs the programs, runs the demo, and asks the doctor."""

import ctypes.util
import json
import os
import re
import resource
import subprocess
import tomllib

import numpy as np
import pytest
import yaml

from harness import DEADLINE_SECONDS, GRADMESH, ROOT, assert_mentions, bound
from jobs import endless_job, line_job
from outputs import Output


def test_the_installed_programs_run_the_demo(run, sandbox):
    prefix = sandbox.directory / "prefix"
    install = ["cmake", "--install", GRADMESH.parents[1], "--prefix", prefix]
    subprocess.run(install, check=True, timeout=DEADLINE_SECONDS)
    sandbox.programs = prefix / "bin"
    sandbox.environment["PATH"] = os.defpath
    libraries = subprocess.check_output(["ldd", *sandbox.programs.iterdir()], text=True)
    assert f"{GRADMESH.parents[1]}/" not in libraries

    demo = run.cli("demo")

    folder = sandbox.directory / "gradmesh-demo"
    ratings = np.loadtxt(folder / "ratings.csv", delimiter=",", skiprows=1, usecols=2)
    assert Output(folder / "model").evaluation["rmse"] < 0.5 * ratings.std()
    assert len(Output(folder / "model").rows_by_rank) == 2
    assert 1 <= json.loads(demo.stdout.splitlines()[-1])["score"] <= 5
    assert "gradmesh-demo" in run.cli("demo", expect=2).stderr
    assert (prefix / "share/gradmesh/helm/gradmesh/dashboards/job.json").is_file()


@pytest.mark.parametrize("gpus", [1, 3])
def test_the_demo_takes_up_to_two_gpus(run, sandbox, gpus):
    sandbox.use_gpu_doubles(gpus)

    run.cli("demo")

    ranks = Output(sandbox.directory / "gradmesh-demo/model").status["ranks"]
    assert [rank["gpu"] for rank in ranks] == ["GPU-0d0b1e", "GPU-1d0b1e"][:gpus]


def test_all_parts_have_one_version(run):
    first, commit, back_ends = run.cli("--version").stdout.splitlines()
    version = first.removeprefix("gradmesh ")

    assert re.fullmatch(r"commit: ([0-9a-f]{12,}(-dirty)?|unknown)", commit)
    assert re.fullmatch(r"back ends: CPU, MPI [\d.]+, LibTorch [\d.]+", back_ends)
    client = tomllib.loads((ROOT / "client/python/pyproject.toml").read_text())
    assert client["project"]["version"] == version
    for path in ["conda/recipe.yaml", "helm/gradmesh/Chart.yaml"]:
        assert f"version: {version}\n" in (ROOT / "deploy" / path).read_text()
    for path in ["helm/gradmesh/values.yaml", "docker/compose.yaml"]:
        assert f"image: gradmesh:{version}\n" in (ROOT / "deploy" / path).read_text()


def test_the_package_has_the_libraries_that_are_tested():
    recipe = yaml.safe_load((ROOT / "deploy/conda/recipe.yaml").read_text())
    packaged = [each for each in recipe["requirements"]["host"] if isinstance(each, str)]
    section = (ROOT / "environment.yml").read_text().split("# Libraries")[1].split("#")[0]

    assert dict(re.match(r"(\S+) ([\d.]+)\.\*", each).groups() for each in packaged) == dict(
        re.findall(r"- ([\w-]+)=([\d.]+)", section)
    )


def test_a_batch_system_does_not_choose_the_hosts(run, tmp_path):
    allocation = {
        "SLURM_JOBID": 7,
        "SLURM_NODELIST": "127.0.0.[2-3]",
        "SLURM_TASKS_PER_NODE": "1(x2)",
        "SLURM_JOB_CPUS_PER_NODE": "1(x2)",
    }
    assert len(run(line_job(tmp_path, 3), "--ranks=2", env=allocation).steps) == 3


def faults(doctor):
    """Returns {subject: message and remedy} for each fault that the doctor has found."""
    return dict(re.findall(r"^  BAD  (.+?)  +(.*\n.*)", doctor.stdout, re.MULTILINE))


def test_the_doctor_times_a_healthy_host(run):
    doctor = run.cli("doctor", "--ranks=2")

    assert re.search(r"ok +all-reduce +16.8 MB among 2 ranks on 1 worker in \d", doctor.stdout)
    assert_mentions(doctor.stdout, "GPUs", "MPI", "storage", "shared memory", "open files")


def test_the_doctor_says_how_to_raise_a_limit(run):
    doctor = run.cli(
        *("doctor", "--ranks=1"),
        expect=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200)),
    )

    assert list(faults(doctor)) == ["open files"]
    assert_mentions(faults(doctor)["open files"], "at most 200", "ulimit -n")
    assert "found 1 fault" in doctor.stderr


def test_the_doctor_sees_too_little_shared_memory(run, network):
    network.add_host("small")
    mount = ["sh", "-c", 'mount -t tmpfs -o size=8m none /dev/shm && exec "$@"', "sh"]
    doctor = run.cli("doctor", "--ranks=1", expect=1, shell=[*network.shell_of("small"), *mount])

    assert_mentions(faults(doctor)["shared memory"], "8.4 MB free", "--shm-size")


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="needs no NVIDIA driver")
def test_the_doctor_sees_gpus_that_lack_a_driver(cluster, sandbox, tmp_path):
    devices = {
        "bare": ("0x10de", "0x030200", None),
        "with-the-free-driver": ("0x10de", "0x030000", "nouveau"),
        "driven-by-the-host": ("0x10de", "0x030200", "nvidia"),
        "passed-on": ("0x10de", "0x030200", "vfio-pci"),
        "sound": ("0x10de", "0x040300", None),
        "console": ("0x1a03", "0x030000", None),
    }
    for name, (vendor, kind, driver) in devices.items():
        (folder := tmp_path / "bus" / name).mkdir(parents=True)
        (folder / "vendor").write_text(vendor + "\n")
        (folder / "class").write_text(kind + "\n")
        if driver:
            (folder / "driver").symlink_to(f"../../drivers/{driver}")
    shell = bound(tmp_path / "bus", "/sys/bus/pci/devices")
    if subprocess.run([*shell, "true"]).returncode:
        pytest.skip("needs a PCI bus, and the privilege to make namespaces")
    cluster.start(workers=0).add_worker("hiding", shell=shell)
    del sandbox.environment["CUDA_VISIBLE_DEVICES"]
    cluster.add_worker("looking", shell=shell)

    doctor = cluster.cli("doctor", "--on-cluster", "--ranks=1", expect=1)

    assert re.search(r"looking, .*\n  BAD  GPUs +none: it has 2 GPUs, but no NVIDIA", doctor.stdout)
    assert "found 1 fault" in doctor.stderr


def test_the_doctor_trains_on_all_workers_and_leaves_nothing(cluster):
    cluster.secure().start(workers=2)
    doctor = cluster.cli("doctor", "--on-cluster", env=cluster.add_user("ada"))

    assert_mentions(doctor.stdout, "worker-0, with 1 slot", "among 2 ranks on 2 workers")
    assert not json.loads(cluster.cli("jobs", "--json").stdout).get("jobs")


def test_the_doctor_names_a_worker_with_no_launcher(cluster):
    cluster.start(workers=0).add_worker("bare", options=["--mpirun", "/nowhere/mpirun"])
    found = faults(cluster.cli("doctor", "--on-cluster", expect=1))

    assert_mentions(found["MPI"], "/nowhere/mpirun or /nowhere/prted", "--mpirun")
    assert "/nowhere/mpirun" in found["training"]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_doctor_does_not_wait_for_a_slot(cluster, tmp_path, workers):
    cluster.start(workers=workers)
    if workers:
        cluster.wait_for_step(cluster.submit(endless_job(tmp_path)))

    found = faults(cluster.cli("doctor", "--on-cluster", expect=1))
    assert "no worker has a free slot" in found["training"]
