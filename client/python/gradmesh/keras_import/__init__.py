"""Turns a compiled Keras model into a job, and loads the trained weights back."""

from typing import Any

import keras

from gradmesh.job import Job
from gradmesh.keras_import import internals
from gradmesh.keras_import.comparison import compare_with_keras
from gradmesh.keras_import.losses import describe_losses
from gradmesh.keras_import.network import Network
from gradmesh.keras_import.optimizer import describe_optimizer
from gradmesh.keras_import.options import Options
from gradmesh.keras_import.precision import describe_precision
from gradmesh.keras_import.review import Review
from gradmesh.keras_import.sections import combine, input_features
from gradmesh.keras_import.weights import ImportedModel, load_keras_weights

__all__ = ["from_keras", "load_keras_weights"]


def from_keras(model: keras.Model, **sections: Any) -> Job:
    """Returns a job that trains a compiled Sequential or functional model from its present weights.

    Each input reads the column of its name, or `x` if it is the only one and has none. The label is
    the column `y`, or with several outputs the column of each output's name.

    `sections` are those of a job file, such as `data` and `train`. They are merged into what the
    model gives: mappings at any depth, and the items of `losses` by their `output` or position.

    Raises one ExportError that lists all that gradmesh cannot do as Keras does. To find what the
    layers' options do not show, it runs a small job on made-up rows and compares that with Keras,
    or warns if it cannot. The model stays as it was.
    """
    review = Review()
    network = Network(model, review)
    derived: Options = {"name": model.name, "data": {"features": input_features(network, review)}}
    if internals.has_loss(model) and model.optimizer is not None:
        derived["losses"] = describe_losses(model, network, review)
        derived["optimizer"] = describe_optimizer(model.optimizer, network, review)
        derived["train"] = describe_precision(model.optimizer, network)
    else:
        review.refuse("it must be compiled with a loss and an optimizer")
    # The variables of a layer that is already refused would only repeat that.
    if network.strays and not review.refusals:
        review.refuse(f"the variables {', '.join(network.strays)} belong to none of its layers")
    if review.refusals:
        # A doubt may well be unfounded, and only a model without refusals can be compared.
        review.doubts.clear()
        review.conclude()
    imported = ImportedModel.of(network)
    job = Job(model=imported, **combine(derived, sections, network))
    compare_with_keras(model, network, imported, derived["losses"], review)
    review.conclude()
    return job
