"""The benchmark runs, is fair to its peer and reports what it measured. Speed is not tested."""

import re
import subprocess
import sys

import numpy as np
import pytest

from bench.compare import measure, report
from bench.setups import BenchmarkError, Run, Setup
from bench.workload import log_uniform_ids
from harness import DEADLINE_SECONDS, GRADMESH, ROOT, assert_mentions


def test_both_sides_learn_the_same_from_a_tiny_recommender(sandbox):
    options = ["recommender", "--scale", "0.01", "--steps", "40", "--repeats", "1"]
    process = subprocess.run(
        [sys.executable, "-m", "bench", *options],
        cwd=ROOT,
        env=sandbox.environment | {"GRADMESH": str(GRADMESH)},
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
    )

    assert process.returncode == 0, process.stderr
    assert re.search(r"gradmesh is [\d.]+ \(.*\) times as fast as PyTorch", process.stdout)
    final_losses = re.findall(r"(gradmesh|PyTorch) .* loss [\d.]+ -> ([\d.]+)", process.stdout)
    assert {system for system, _ in final_losses} == {"gradmesh", "PyTorch"}
    # They differ in their initial weights and in the order of the rows.
    losses = [float(loss) for _, loss in final_losses]
    assert max(losses) < 1.2 * min(losses), process.stdout


def test_the_benchmark_of_a_large_cluster_runs_on_a_small_one(sandbox):
    options = ["--workers=5", "--queued=20", "--seconds=1", "--repeats=1"]
    process = sandbox.start(
        sys.executable,
        "-m",
        "bench.cluster",
        *options,
        env={"PYTHONPATH": f"{ROOT}:{ROOT}/client/python"},
    )

    assert process.wait() == 0, process.stderr
    assert_mentions(
        process.stdout, "99th percentile", "5 workers, 5 running", " 0 restarts", "first step"
    )


def test_the_benchmark_of_preparing_runs_on_small_files(sandbox):
    options = ["-m", "bench.prepare", "--rows", 2000, "--repeats", 1]
    process = sandbox.start(sys.executable, *options, env={"PYTHONPATH": ROOT})

    assert process.wait() == 0, process.stderr
    assert_mentions(process.stdout, "20,000 rows  pandas with pyarrow", "the time grows")


def replayed(system, description, milliseconds, losses=(2, 1, 1, 1, 1)):
    """A set-up whose runs have the given step times, after a slow first step."""
    runs = iter(Run([9, *[each / 1000] * 4], list(losses)) for each in milliseconds)
    return Setup(system, description, lambda: next(runs))


def test_ratio_compares_the_best_setups_repeat_by_repeat():
    setups = [
        replayed("gradmesh", "slow", [3, 0.1, 3]),
        replayed("gradmesh", "fast", [1, 2, 1]),
        replayed("PyTorch", "fast", [4, 6, 5]),
        replayed("PyTorch", "slow", [9, 9, 9]),
    ]
    *times, ratio = report(measure(setups, repeats=3))
    assert "5.00 (4.00 to 6.00) ms a step" in times[2]
    assert ratio == "gradmesh is 4.00 (3.00 to 5.00) times as fast as PyTorch"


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
