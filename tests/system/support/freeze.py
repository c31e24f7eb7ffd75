"""Stores what this version writes, in a new folder of tests/frozen, for all later ones to open."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from clusters import Cluster
from harness import ROOT, Runner, Sandbox, bound
from inputs import write_csv
from jobs import BY_ROWS, NUMBER, layer, loss, make_job, split
from recovery import Injector

FROZEN = ROOT / "tests/frozen"
# A database has absolute paths, so its cluster always finds its folder here.
MOUNT = Path("/mnt")
FINISHED, PAUSED = 1, 2


def open_cluster(sandbox):
    """Starts the cluster whose storage and accounts are in the sandbox's folder `stored`."""
    stored = sandbox.directory / "stored"
    cluster = Cluster(sandbox).secure()
    for name, role in [("accounts.json", "coordinator"), ("token", "admin"), ("token", "worker")]:
        fresh, kept = cluster.secrets / role / name, stored / f"{role}-{name}"
        shutil.copy(*((kept, fresh) if kept.exists() else (fresh, kept)))
    cluster.shell = bound(stored, MOUNT)
    cluster.storage = MOUNT / "storage"
    cluster.start_coordinator()
    cluster.storage = stored / "storage"
    cluster.add_worker("worker", slots=2, shell=cluster.shell)
    return cluster


def write_jobs(stored):
    import torch

    import gradmesh

    random = np.random.default_rng(0)
    word, x = random.integers(9, size=64), random.normal(size=(2, 64)).round(2)
    rows = {
        "word": [f"w{w}" for w in word],
        "a": x[0],
        "b": x[1],
        "y": np.sin(word + x[0]).round(2),
    }
    write_csv(stored / "rows.csv", rows)
    sizes = {"number": {"scale": "standard"}, "columns": ["a", "b"]}
    job = make_job(
        {"word": {"category": {}}, "input": sizes, "y": NUMBER},
        [
            layer("embedding", "table", "word", output_dim=4),
            layer("concatenate", "both", "table", "input"),
            layer("dense", "hidden", "both", units=4, activation="tanh"),
            layer("dropout", "drop", "hidden", rate=0.2),
            layer("dense", "out", "drop", units=1),
        ],
        [loss("mse", "out")],
        data={"train": "rows.csv", "eval": "rows.csv", "shuffle": True},
        optimizer={"adam": {"learning_rate": 0.01}},
        train={"batch_size": 8, "steps": 16},
        checkpoint={"every_steps": 2, "keep": 1},
        layout=split({"table/embeddings": BY_ROWS}),
        resources={"ranks": 2},
    )
    (stored / "job.json").write_text(json.dumps(job, indent=1))

    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1))
    gradmesh.export_torch(module, [torch.ones(3, 2)]).save(stored / "exported")
    job["model"] = {"program": "exported/model.gmp", "weights": "exported/weights.safetensors"}
    job |= {"losses": loss("mse", "output"), "layout": {}}
    del job["data"]["features"]["word"]
    (stored / "exported.json").write_text(json.dumps(job, indent=1))


def freeze(sandbox, target):
    stored, run = sandbox.directory / "stored", Runner(sandbox)
    stored.mkdir()
    write_jobs(stored)
    injector = Injector(sandbox)
    cluster = open_cluster(sandbox)
    cluster.submit(MOUNT / "job.json", "--wait", "--label=kind=frozen")
    injector.arm("fsync", "sleep 3", "--rank 0", "step-000000004/rank-0")
    cluster.submit(MOUNT / "job.json")
    injector.await_strike("fsync")
    cluster.cli("pause", PAUSED)
    assert cluster.status(PAUSED)["state"] == "PAUSED"
    finished = cluster.output(FINISHED)
    cluster.stop()
    answers = {
        "predictions": run.predict(finished, "--data", stored / "rows.csv"),
        "exported_losses": run(stored / "exported.json").losses,
    }

    (stored / "answers.json").write_text(json.dumps(answers) + "\n")
    with closing(sqlite3.connect(stored / "storage/coordinator.db")) as database:
        database.execute("VACUUM")
    # Prepared data belongs to one version.
    passing = shutil.ignore_patterns("cache", "attempts", "tensorboard")
    shutil.copytree(stored, target, ignore=passing)


if __name__ == "__main__":
    with TemporaryDirectory() as directory, TemporaryDirectory() as temporary:
        freeze(Sandbox(Path(directory), Path(temporary)), FROZEN / sys.argv[1])
