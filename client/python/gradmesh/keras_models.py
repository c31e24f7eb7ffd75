"""Converts a compiled Keras model to a job, and loads the trained weights back into it.

A model takes one of two routes. `keras_import` writes it as a job's list of layers, on any back
end. If that cannot be done, `keras_export` traces it as a Program, on the PyTorch back end.
"""

import os
from contextlib import suppress
from typing import Any

import keras

from gradmesh import keras_import
from gradmesh.errors import ExportError
from gradmesh.job import Job
from gradmesh.keras_export import loading
from gradmesh.keras_export.names import Names
from gradmesh.keras_export.training import describe_training
from gradmesh.keras_import.comparison import MetricDiffersError
from gradmesh.keras_import.review import Review
from gradmesh.keras_import.weights import HasDirectory
from gradmesh.paths import any_path
from gradmesh.weights import SavedWeights


def from_keras(model: keras.Model, *, example: Any = None, **sections: Any) -> Job:
    """Converts a compiled Keras model to a `Job` that trains it from its current weights.

        job = gradmesh.from_keras(model, data={"train": {"x": x, "y": y}}, train={"epochs": 3})
        gradmesh.load_keras_weights(model, gradmesh.run(job, ranks=2))

    Each input reads the data column with its name; a single unnamed input reads `x`. The label is
    the column `y`, or with several outputs, the column with each output's name.

    A model of the layers and losses that gradmesh has becomes a list of layers. Any other, such as
    one with a custom layer or loss, or a subclassed model, is traced with `export_torch`, which
    needs KERAS_BACKEND=torch. Either way, the result is compared with Keras on a few rows. A model
    that is not built is built, as by `fit`; it is not modified otherwise.

    Args:
        model: A model that is compiled with an optimizer, and with a loss unless it adds its own.
        example: A table with a few rows of the inputs and labels, as the model takes them. A traced
            model needs it if neither a `keras.Input` nor a training table in memory shows their
            shapes.
        **sections: Sections of the job as for `Job`, such as `data` and `train`. They are merged
            into those derived from the model: mappings at any depth, and the items of `losses` by
            their `output` or their position.

    Returns:
        A `Job` with the model, a copy of its weights, and its losses, metrics and optimizer.

    Raises:
        ExportError: gradmesh cannot train the model as Keras would. The message lists every reason.
        TypeError: `losses` is not a list of mappings.
        ValueError: An item of `losses` fits none of the model's outputs.
    """
    try:
        return keras_import.from_keras(model, **sections)
    except MetricDiffersError:
        raise
    except ExportError as refusal:
        # The importer builds a Sequential model if the data allows that, and else says what to do.
        is_unbuilt = isinstance(model, keras.Sequential) and not model.built and example is None
        if is_unbuilt or not isinstance(model, keras.Model):
            raise
        reasons = str(refusal)
    # These refusals hold on any back end, so they come before the advice to change that.
    review = Review()
    describe_training(model, Names(model), review)
    review.conclude()
    if (backend := keras.backend.backend()) != "torch":
        raise ExportError(
            f"gradmesh must trace this model, which it cannot do on Keras's {backend} back end; "
            "set the environment variable KERAS_BACKEND=torch before Keras is imported, and write "
            f"custom code with keras.ops. Without a trace, {reasons}"
        )
    from gradmesh.keras_export.job import export_job

    return export_job(model, example, sections)


def load_keras_weights(model: keras.Model, source: str | os.PathLike[str] | HasDirectory) -> None:
    """Loads trained weights into the Keras model that `from_keras` made the job from.

    Variables are matched by their layers' names, so the same model built again also works if its
    layers have the same names. If an error is raised, the model is unchanged.

    Args:
        model: The model whose weights are replaced. It must be built.
        source: The job's `Result`, its output folder, a safetensors file, or the index of a sharded
            one. A path may be an s3:// URL.

    Raises:
        ValueError: The file is not safetensors, or variables are missing from it or have other
            shapes. The message lists them all.
        ExportError: The model is not built.
    """
    # The route that the job took depends on the arguments of `compile`, which the model may lack by
    # now. So the file is tried under the names of both routes.
    mismatch: ValueError | None = None
    with suppress(ExportError):
        try:
            keras_import.load_keras_weights(model, source)
            return
        except ValueError as error:
            mismatch = error
    if not isinstance(model, keras.Model) or not model.weights:
        raise ExportError(
            f"found a {type(model).__name__} that has no weights; pass a Keras model, and build it "
            "first by calling it on a batch"
        )
    path = any_path(source if isinstance(source, str | os.PathLike) else source.directory)
    weights = SavedWeights(path)
    if faults := loading.faults_in(weights, model):
        raise mismatch or ValueError(f"{weights.file}: {'; '.join(faults)}")
    loading.load(weights, model)
