"""Shorthand for the jobs that tests write."""

from inputs import write_csv

NUMBER = {"number": {}}
ID = {"id": {}}
FROZEN = {"trainable": False}
BY_ROWS = ["model", "unsharded"]
BY_COLUMNS = ["unsharded", "model"]


def make_job(features, layers, losses, *, data=(), model=(), **sections):
    """Returns a job, by default one epoch of SGD at 0.1 over train.jsonl in file order."""
    return {
        "data": {"train": "train.jsonl", "shuffle": False, "features": features, **dict(data)},
        "model": {"layers": layers, **dict(model)},
        "losses": losses,
        "optimizer": {"sgd": {"learning_rate": 0.1}},
    } | sections


def layer(kind, name, *inputs, **options):
    return {"name": name, "inputs": list(inputs), kind: options}


def reuse(owner, name, *inputs):
    return {"name": name, "inputs": list(inputs), "reuse": owner}


def loss(kind, output, label="y", **options):
    return {"output": output, "label": label, "loss": kind, **options}


def constant(value):
    return {"constant": {"value": value}}


def split(rules):
    """Returns the `layout` section for {regex of variable names: dims}."""
    return {"map": [{"match": match, "dims": dims} for match, dims in rules.items()]}


def line_job(folder, steps, name="line"):
    """Returns a job that fits a line to four points, for tests in which any model will do."""
    points = folder / "line.csv"
    if not points.exists():
        write_csv(points, {"x": [-2, -1, 1, 2], "y": [-3, -1, 3, 5]})
    return make_job(
        {"x": NUMBER, "y": NUMBER},
        [layer("dense", "line", "x", units=1)],
        [loss("mse", "line", metrics=["rmse"])],
        data={"train": points, "eval": points},
        name=name,
        train={"batch_size": 4, "steps": steps},
        eval={"every_steps": 100},
    )


def endless_job(folder, name="endless"):
    return line_job(folder, 10**9, name)
