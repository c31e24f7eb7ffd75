"""Converts a compiled Keras model to a list of layers, as the first route of `keras_models`.

Unlike `torch_export`, this package traces nothing. A job can list layers with Keras's names and
options, so the import copies each layer's configuration. The modules:

    network: Walks the model's graph, and writes the job's list of layers.
    layers, activations, calls, variables: Convert one layer, its call and its variables.
    operations: Converts what the model computes outside layers, such as `x * 0.5`.
    inputs, shapes: Name the model's inputs, and refuse shapes on which Keras differs.
    unbuilt, data, datasets: Build a Sequential from its data; take sparse matrices and PyDatasets.
    masks, logits, gradients: Track which tensors carry a mask, hold logits, or get a gradient.
    losses, metrics, optimizer, precision: Convert the arguments of `compile`, and dtype policies.
    sections: Merges the user's sections into the derived ones.
    comparison, reference, synthetic_data: Run the job and Keras on the same data, and compare.
    weights: Copies weights into the job and back.
    options, review: Copy options, and collect errors and warnings, for all of the above.
    internals: The only module that reads Keras's private attributes.
"""

from typing import Any

import keras

from gradmesh.job import Job
from gradmesh.keras_import import internals
from gradmesh.keras_import.comparison import compare_with_keras
from gradmesh.keras_import.data import with_keras_data
from gradmesh.keras_import.losses import describe_losses
from gradmesh.keras_import.network import Network
from gradmesh.keras_import.optimizer import describe_optimizer
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.precision import describe_precision
from gradmesh.keras_import.review import Review
from gradmesh.keras_import.sections import combine, input_features
from gradmesh.keras_import.unbuilt import build_from_data
from gradmesh.keras_import.weights import ImportedModel, load_keras_weights

__all__ = ["from_keras", "load_keras_weights"]


def from_keras(model: keras.Model, **sections: Any) -> Job:
    """Does the work of `gradmesh.from_keras` for a model whose layers and losses a job has.

    To check the conversion, this function runs a small job on synthetic data on this host, and
    compares the results with Keras's. If it cannot, it warns. The model is not modified.

    Raises:
        ExportError: gradmesh cannot train the model as Keras would. The message lists every reason.
        TypeError: `losses` is not a list of mappings.
        ValueError: An item of `losses` matches none of the model's outputs.
    """
    build_from_data(model, sections.get("data"))
    review = Review()
    network = Network(model, review)
    derived: Options = {"name": model.name, "data": {"features": input_features(network, review)}}
    if internals.has_loss(model) and model.optimizer is not None:
        derived["losses"] = describe_losses(model, network, review)
        derived["optimizer"] = describe_optimizer(model.optimizer, network, review)
        derived["train"] = describe_precision(model.optimizer, network)
    else:
        review.refuse("it must be compiled with a loss and an optimizer")
    # A refused layer also leaves its variables unowned, which need not be reported twice.
    if network.unowned_variables and not review.refusals:
        review.refuse(
            f"the variables {', '.join(network.unowned_variables)} do not belong to any of its "
            "layers"
        )
    if review.refusals:
        # Doubts are dropped, because only the comparison could confirm them, and it cannot run on a
        # refused model.
        review.doubts.clear()
        review.conclude()
    imported = ImportedModel.of(network)
    job = Job(
        model=imported, **with_keras_data(combine(derived, sections, network), network, review)
    )
    compare_with_keras(model, network, imported, derived["losses"], review)
    review.conclude()
    return job
