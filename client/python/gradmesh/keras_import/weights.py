"""Copies weights from a Keras model into a job, and from a trained job back into the model."""

import os
from dataclasses import dataclass, field
from typing import Any, Protocol

import keras
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from gradmesh.errors import ExportError
from gradmesh.keras_import.network import Network
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.review import Review
from gradmesh.keras_import.variables import adapted_layers
from gradmesh.paths import any_path, local_path
from gradmesh.weights import SavedWeights


class HasDirectory(Protocol):
    @property
    def directory(self) -> str | os.PathLike[str]: ...


@dataclass(frozen=True)
class ImportedModel:
    """The `gradmesh.Model` of an imported job: its layers, and a snapshot of the weights."""

    layers: list[Options]
    weights: dict[str, NDArray[np.float32]] = field(repr=False)

    @classmethod
    def of(cls, network: Network) -> "ImportedModel":
        weights = {
            name: np.array(keras.ops.convert_to_numpy(variable), np.float32, order="C")
            for name, variable in network.variables.items()
        }
        return cls(network.layers, weights)

    def save(self, directory: str | os.PathLike[str]) -> dict[str, Any]:
        """Writes weights.safetensors, and returns the job's `model` section."""
        path = local_path(directory) / "weights.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(self.weights, path)
        return {"layers": self.layers, "weights": str(path)}


def load_keras_weights(model: keras.Model, source: str | os.PathLike[str] | HasDirectory) -> None:
    """Loads trained weights into the Keras model that `from_keras` made the job from.

    Variables are matched by their layers' names, so the same model built again also works if its
    layers have the same names. If an error is raised, the model is unchanged.

    Args:
        model: The model whose weights are replaced.
        source: The job's `Result`, its output folder, a safetensors file, or the index of a sharded
            one. A path may be an s3:// URL.

    Raises:
        ValueError: The file is not safetensors, or variables are missing from it or have other
            shapes. The message lists them all.
        ExportError: The model has no graph of layers, or has variables that a job cannot have.
    """
    # The review is discarded, since a model that gradmesh cannot train can still be loaded.
    network = Network(model, Review())
    if network.unowned_variables:
        raise ExportError(
            f"cannot load the variables {', '.join(network.unowned_variables)}, since they do not "
            "belong to a layer that gradmesh supports"
        )
    path = any_path(source if isinstance(source, str | os.PathLike) else source.directory)
    weights = SavedWeights(path)
    path, saved = weights.file, weights.read_all("numpy")

    faults = [
        f'"{name}" has the shape {saved[name].shape}, but the model needs {tuple(variable.shape)}'
        if name in saved
        else f'"{name}" is missing'
        for name, variable in network.variables.items()
        if name not in saved or saved[name].shape != tuple(variable.shape)
    ]
    if faults:
        layers = ", ".join(sorted({name.partition("/")[0] for name in saved}))
        raise ValueError(f"{path}: {'; '.join(faults)}. It holds the layers {layers}")
    for name, variable in network.variables.items():
        variable.assign(saved[name])
    # A Normalization computes with copies of its variables.
    for layer in adapted_layers(model):
        layer.finalize_state()
