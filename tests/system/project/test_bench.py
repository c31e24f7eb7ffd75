"""The benchmark runs, is fair to its peer and reports what it measured. Speed is not tested."""

import json
import re
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from bench.agreement import TOLERANCE, check_agreement
from bench.compare import describe, finalists, matches, measure, verdict
from bench.setups import BenchmarkError, Run, Setup
from bench.workload import Peer, Workload, log_uniform_ids
from bench.workloads import WORKLOADS
from harness import ROOT, assert_mentions
from scripts import output_of

WITH_SOURCES = {"PYTHONPATH": f"{ROOT}:{ROOT}/client/python"}


def test_the_benchmark_runs_on_a_tiny_recommender(sandbox):
    options = ["recommender", "--scale=0.01", "--steps=40", "--repeats=1", "--peer=DDP"]
    process = sandbox.start(
        sys.executable, "-m", "bench", *options, "--chart=chart.svg", env=WITH_SOURCES
    )

    assert process.wait() == 0, process.stderr
    assert re.search(r"gradmesh .* is [\d.]+ times as fast as DDP", process.stdout)
    assert_mentions(process.stdout, "all losses agree", "table traffic alone take")
    chart = ElementTree.parse(sandbox.directory / "chart.svg")
    assert_mentions("".join(chart.getroot().itertext()), "recommender", "against DDP")


@pytest.fixture
def peers_in_process(monkeypatch):
    """Spares each peer the import of PyTorch. The test above covers peers as processes."""

    def run_peer(arguments, *_):
        printed = output_of(ROOT / "bench/peers/__main__.py", *arguments, "--rank=0")
        return Run(**json.loads(printed.splitlines()[-1]))

    monkeypatch.setattr("bench.setups._run_peer", run_peer)
    yield
    # A peer turns this on for its whole process.
    torch.set_flush_denormal(False)


@pytest.mark.usefixtures("peers_in_process")
@pytest.mark.parametrize("name", WORKLOADS)
def test_pytorch_computes_the_same_on_a_small_size(tmp_path, name):
    # The peers run without torch.compile, which would take minutes.
    peers = {Peer(peer.system) for peer in WORKLOADS[name].peers if "PyTorch" in peer.system}
    workload = replace(WORKLOADS[name], peers=tuple(peers))
    assert check_agreement(name, workload, tmp_path) <= TOLERANCE


@pytest.mark.usefixtures("peers_in_process")
def test_a_peer_that_computes_something_else_is_noticed(tmp_path):
    def without_a_penalty_in_the_peer(size, directory):
        problem = WORKLOADS["wide-lazy"].make(size, directory)
        problem.job["model"]["layers"][-1]["dense"]["kernel_regularizer"] = {"l2": 0.01}
        return problem

    workload = Workload(without_a_penalty_in_the_peer, steps=5, peers=(Peer("PyTorch"),))
    with pytest.raises(BenchmarkError, match="PyTorch has the losses"):
        check_agreement("wide-lazy", workload, tmp_path)


def test_the_benchmark_of_a_large_cluster_runs_on_a_small_one(sandbox):
    options = ["--workers=5", "--queued=20", "--seconds=1", "--repeats=1"]
    process = sandbox.start(sys.executable, "-m", "bench.cluster", *options, env=WITH_SOURCES)

    assert process.wait() == 0, process.stderr
    assert_mentions(
        process.stdout, "99th percentile", "5 workers, 5 running", " 0 restarts", "first step"
    )


def test_the_benchmark_of_responsiveness_runs_with_one_call_of_each_kind(sandbox):
    options = ["--responsiveness", "--calls=1"]
    process = sandbox.start(sys.executable, "-m", "bench.cluster", *options, env=WITH_SOURCES)

    assert process.wait() == 0, process.stderr
    assert_mentions(process.stdout, "idle, cancel", "frozen storage, cancel", "planning, cancel")


def test_the_benchmark_of_preparing_runs_on_small_files(sandbox):
    options = ["-m", "bench.prepare", "--rows", 2000, "--repeats", 1]
    process = sandbox.start(sys.executable, *options, env=WITH_SOURCES)

    assert process.wait() == 0, process.stderr
    assert_mentions(process.stdout, "20,000 rows  pandas with pyarrow", "the time grows")


def replayed(system, description, milliseconds, losses=(2, 1, 1, 1, 1)):
    """Returns a set-up whose runs have the given step times, after a slow first step."""
    runs = iter(Run([9, *[each / 1000] * 4], list(losses)) for each in milliseconds)
    return Setup(system, description, lambda: next(runs))


def test_ratio_compares_the_best_setups_repeat_by_repeat():
    setups = [
        replayed("gradmesh", "slow", [3, 0.1, 3]),
        replayed("gradmesh", "fast", [1, 2, 1]),
        replayed("PyTorch", "fast", [4, 6, 5]),
        replayed("PyTorch", "slow", [9, 9, 9]),
    ]
    runs = measure(setups, repeats=3)
    (best,) = matches(runs, with_ddp=True)
    assert "5.00 (4.00 to 6.00) ms" in list(describe(runs))[2]
    assert verdict(runs, *best) == (
        "gradmesh (fast) is 4.00 (3.00 to 5.00) times as fast as PyTorch (fast)"
    )


def test_a_step_written_by_hand_does_not_hide_the_best_of_the_others():
    times = {"gradmesh": 1, "PyTorch by hand": 2, "PyTorch": 4, "Keras": 5}
    trials = measure([replayed(system, "", [time]) for system, time in times.items()], repeats=1)
    assert [peer.system for _, peer in matches(trials, with_ddp=False)] == list(times)[1:3]


def test_a_setup_that_came_close_runs_again():
    times = {"gradmesh": 1, "PyTorch": 4, "Keras": 5, "DDP": 9}
    trials = measure([replayed(system, "", [time]) for system, time in times.items()], repeats=1)
    assert [each.system for each in finalists(trials, with_ddp=False)] == list(times)[:3]
    assert finalists(trials, with_ddp=True)[-1].system == "DDP"


@pytest.mark.parametrize("last", [1.99, float("nan")])
def test_a_loss_that_does_not_fall_fails_the_benchmark(last):
    with pytest.raises(BenchmarkError, match=r"gradmesh \(stuck\) did not fall"):
        measure([replayed("gradmesh", "stuck", [1], losses=(2, 2, 2, 2, last))], repeats=1)


def test_ids_are_log_uniform_and_scattered():
    ids = log_uniform_ids(np.random.default_rng(0), table_rows=10_000, count=200_000)
    counts = np.bincount(ids)
    commonest = np.argsort(counts)[-100:]
    assert len(counts) <= 10_000
    assert counts[commonest].sum() / len(ids) == pytest.approx(0.5, abs=0.02)
    assert set(commonest // 1000) == set(range(10))
