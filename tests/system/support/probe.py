"""A model that outputs its input features, so that tests can see how a file was parsed."""

import json

import numpy as np

from inputs import write_safetensors
from jobs import layer, make_job

MOST_IDS = 300


def _is_numeric(feature):
    return any(kind in feature for kind in ("number", "mask", "sparse", "image", "audio"))


class Probe:
    """Trains on `data` at learning rate 0. `read` then returns {feature: value} for each row."""

    def __init__(self, run, features, *options, **data):
        self.run = run
        self.result = run(self.job(run.sandbox.directory, features, **data), *options)

    @staticmethod
    def job(folder, features, **data):
        layers = []
        for name, feature in features.items():
            if "sparse" in feature:
                size = feature["sparse"].get("size", 8)
                kind = layer("dense", f"{name}_", name, units=size, kernel_initializer="identity")
            elif _is_numeric(feature):
                kind = layer("activation", f"{name}_", name, activation="linear")
            else:
                kind = layer("embedding", f"{name}_", name, input_dim=MOST_IDS, output_dim=1)
            layers.append(kind)
        tables = {
            f"{each['name']}/embeddings": np.arange(MOST_IDS)[:, None]
            for each in layers
            if "embedding" in each
        }
        return make_job(
            features,
            layers,
            [{"output": each["name"]} for each in layers],
            data=data,
            model={
                "weights": write_safetensors(folder / "probe.safetensors", tables),
                "strict": False,
            },
            optimizer={"sgd": {"learning_rate": 0}},
            train={"batch_size": 64, "steps": 1},
        )

    @property
    def vocabularies(self):
        return json.loads((self.result.directory / "vocabularies.json").read_text())

    def read(self, *paths, options=()):
        rows = self.run.predict(self.result, "--data", *paths, *options)
        return [row and {k.removesuffix("_"): value for k, value in row.items()} for row in rows]

    def column(self, name, *paths, options=()):
        return [row[name] for row in self.read(*paths, options=options)]

    def refusal(self, *paths, options=()):
        arguments = ("predict", self.result.directory, "--data", *paths, *options)
        process = self.run.cli(*arguments, expect=2)
        assert process.stdout == ""
        assert len(process.stderr.splitlines()) == 1, process.stderr
        return process.stderr
