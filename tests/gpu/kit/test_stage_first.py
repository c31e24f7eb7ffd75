"""Tries what a new user does first, from the simplest job to the most involved."""

import json

import numpy as np

import gradmesh
from device import GPUS, assert_trained_on
from jobs import constant, line_job
from outputs import Output
from python_client import line_in_memory


def test_a_job_finds_the_device_by_itself_and_fits_a_line(device, judge, tmp_path):
    job = line_job(tmp_path, 5)
    job["model"]["layers"][0]["dense"]["kernel_initializer"] = constant(0)

    result = device.start(job, {"resources.device": None, "resources.threads": None}).result()

    # Each step of SGD at 0.1 takes a half off the slope's error, and a fifth off the bias's.
    slope, bias = 2 * 0.5 ** np.arange(6), 0.8 ** np.arange(6)
    judge.close("losses", result.losses, (2.5 * slope**2 + bias**2)[:5])
    judge.close(
        "weights", result.weights, {"line/kernel": [[2 - slope[5]]], "line/bias": [1 - bias[5]]}
    )
    judge.note(f"the first step took {result.steps[0]['seconds']:.2f} s")


def test_the_doctor_finds_nothing_wrong(device, judge):
    doctor = device.cli("doctor", "--ranks=1")

    judge.note(doctor.stdout)
    assert (f"{GPUS}, such as" if GPUS else "none: ") in doctor.stdout


def test_the_python_client_trains(device, judge, sandbox, monkeypatch):
    for name, value in sandbox.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(sandbox.directory / "user-cache"))
    monkeypatch.setenv("GRADMESH", str(sandbox.programs / "gradmesh"))

    result = gradmesh.run(line_in_memory(60), out=sandbox.directory / "out", progress=False)

    assert_trained_on(Output(result.directory).status, bool(GPUS))
    judge.close("RMSE", result.evaluation["rmse"], 0)


def test_the_demo_trains_and_predicts(device, judge, sandbox):
    demo = device.cli("demo")

    folder = sandbox.directory / "gradmesh-demo"
    model = Output(folder / "model")
    spread = np.loadtxt(folder / "ratings.csv", delimiter=",", skiprows=1, usecols=2).std()
    judge.note(f"the RMSE is {model.evaluation['rmse']:.3f}, and that of the mean {spread:.3f}")
    assert_trained_on(model.status, bool(GPUS))
    assert model.evaluation["rmse"] < 0.5 * spread
    assert 1 <= json.loads(demo.stdout.splitlines()[-1])["score"] <= 5
