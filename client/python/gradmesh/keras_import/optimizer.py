"""Converts a Keras optimizer and its learning-rate schedule to a job's `optimizer` section."""

import re
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from gradmesh.keras_import import internals
from gradmesh.keras_import.network import Network
from gradmesh.keras_import.options import (
    Options,
    defaults_of,
    name_of,
    plain,
    refuse_overrides,
    stock_class,
    translate,
)
from gradmesh.keras_import.review import Review
from gradmesh.v1.optimizer_pb2 import OptimizerSpec, Schedule

# The keys are the names of Keras's classes, in lower case.
_METHODS = {field.name: field for field in OptimizerSpec.DESCRIPTOR.oneofs_by_name["method"].fields}
_SCHEDULES = {field.name.replace("_", ""): field for field in Schedule.DESCRIPTOR.fields}
_CLIPPINGS = [field.name for field in OptimizerSpec.DESCRIPTOR.oneofs_by_name["clipping"].fields]
# These options are ignored. The two for EMA have no effect without use_ema, which is refused.
_IGNORED_OPTIONS = {"name", "ema_momentum", "ema_overwrite_frequency"}


def describe_optimizer(optimizer: keras.Optimizer, network: Network, review: Review) -> Options:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        refuse_overrides(optimizer, review.about("the LossScaleOptimizer"))
        optimizer = optimizer.inner_optimizer
    review = review.about(f"the optimizer {type(optimizer).__name__}")
    method = _METHODS.get(stock_class(optimizer).__name__.lower())
    if method is None:
        review.refuse(f"gradmesh has only {', '.join(_METHODS)}")
        return {}
    refuse_overrides(optimizer, review)
    if steps := int(keras.ops.convert_to_numpy(optimizer.iterations)):
        review.refuse(
            f"it is at step {steps}, and its state cannot be carried over; compile the model "
            "with a new one"
        )

    # The options are read as attributes, because get_config fails on a custom schedule.
    defaults = defaults_of(stock_class(optimizer))
    given = {name: getattr(optimizer, name) for name in defaults if name != "learning_rate"}
    given["weight_decay"] = given["weight_decay"] or 0
    section = {name: plain(limit) for name in _CLIPPINGS if (limit := given.pop(name))}
    given["learning_rate"], schedule = _rate_and_schedule(optimizer, review)
    if given["weight_decay"]:
        variables = network.variables.items()
        excluded = [name for name, v in variables if not internals.decays(optimizer, v)]
        given["exclude_from_weight_decay"] = _expressions(excluded) or None
    section[method.name] = translate(given, method.message_type, defaults, review, _IGNORED_OPTIONS)
    if schedule:
        section["schedule"] = schedule
    return section | frozen_groups(network)


def frozen_groups(network: Network) -> Options:
    """Returns the parameter group that freezes individual variables, as part of `optimizer`."""
    group = {"match": "|".join(_expressions(network.frozen)), "trainable": False}
    return {"groups": [group]} if network.frozen else {}


def _expressions(names: Iterable[str]) -> list[str]:
    return [f"^{re.escape(name)}$" for name in names]


def _rate_and_schedule(optimizer: keras.Optimizer, review: Review) -> tuple[Any, Options | None]:
    rate = internals.learning_rate_of(optimizer)
    if isinstance(rate, keras.Variable):
        # The float32 is converted through its shortest decimal form, so that 0.001 stays 0.001.
        return float(str(np.float32(keras.ops.convert_to_numpy(rate)))), None
    review = review.about(f"the learning rate {name_of(rate)}")
    stock = stock_class(rate)
    kind = _SCHEDULES.get(stock.__name__.lower())
    if kind is None or not stock.__module__.startswith("keras."):
        review.refuse(
            "use a number, CosineDecay, ExponentialDecay, PolynomialDecay or PiecewiseConstantDecay"
        )
        return None, None
    refuse_overrides(rate, review)

    defaults = defaults_of(stock)
    given = {name: getattr(rate, name) for name in defaults}
    peak = given.pop("initial_learning_rate", None)
    if (target := given.pop("warmup_target", None)) is None:
        # Keras ignores the steps of a warm-up that has no target.
        given.pop("warmup_steps", None)
    else:
        if given["warmup_steps"] and peak != 0:
            review.refuse(f"initial_learning_rate={peak} is not supported; a warm-up starts at 0")
        peak = target
    for name in given.keys() & {"warmup_steps", "decay_steps", "boundaries"}:
        steps = np.asarray(given[name])
        if np.any(steps % 1):
            review.refuse(f"{name}={given[name]} is not supported; count whole steps")
        given[name] = steps.astype(np.int64)
    return peak, {
        kind.name: translate(given, kind.message_type, defaults, review, _IGNORED_OPTIONS)
    }
