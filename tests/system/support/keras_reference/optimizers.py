"""Turns a job's optimizer and its groups into Keras optimizers."""

import re

import keras
from keras.optimizers import schedules

CLIPPINGS = {"clipnorm", "global_clipnorm", "clipvalue"}
SETTINGS = CLIPPINGS | {"schedule", "sparse_updates", "groups", "match", "trainable"}
METHODS = {n.lower(): value for n, value in vars(keras.optimizers).items() if n[0].isupper()}
DECAYS = {
    "exponential_decay": schedules.ExponentialDecay,
    "polynomial_decay": schedules.PolynomialDecay,
    "warmup": lambda rate: lambda step: rate,
}


class GroupedOptimizer:
    """Has a Keras optimizer for each group. Clipping comes first, because it spans the groups."""

    def __init__(self, spec, variables):
        self._clip = keras.optimizers.SGD(**{key: spec[key] for key in CLIPPINGS & spec.keys()})
        self._groups = []
        left = {name: variable for name, variable in variables.items() if variable.trainable}
        self.trainable = {}
        for group in [*spec.get("groups", []), {"match": ".*"}]:
            own = {n: left.pop(n) for n in list(left) if re.fullmatch(group["match"], n)}
            for variable in own.values():
                variable.trainable = group.get("trainable", True)
            if own and group.get("trainable", True):
                inherited = SETTINGS & spec.keys() if group.keys() - SETTINGS else spec.keys()
                optimizer = make_optimizer({key: spec[key] for key in inherited} | group, own)
                self._groups.append((optimizer, own))
                self.trainable |= own

    def apply(self, gradients):
        """Takes the gradients in the order of `trainable`."""
        clipped = dict(zip(self.trainable, self._clip._clip_gradients(gradients), strict=True))
        for optimizer, variables in self._groups:
            optimizer.apply([clipped[name] for name in variables], variables.values())


def make_optimizer(spec, variables):
    [kind] = spec.keys() - SETTINGS
    options = dict(spec[kind])
    exclusions = options.pop("exclude_from_weight_decay", [])
    if "schedule" in spec:
        options["learning_rate"] = _schedule(spec["schedule"], options.get("learning_rate"))
    optimizer = METHODS[kind](**options)
    # Given the expressions, Keras would search only the last part of a name.
    optimizer.exclude_from_weight_decay(
        [v for name, v in variables.items() if any(re.search(e, name) for e in exclusions)]
    )
    optimizer.build(list(variables.values()))
    return optimizer


class WarmedUp(schedules.LearningRateSchedule):
    """Puts the warm-up that Keras has only for its cosine decay before any schedule."""

    def __init__(self, rate, steps, decay):
        self._rate, self._steps, self._decay = rate, steps, decay

    def __call__(self, step):
        step = int(step)
        if step < self._steps:
            return self._rate * step / self._steps
        return self._decay(step - self._steps)


def _schedule(spec, rate):
    [(kind, options)] = spec.items()
    if kind == "piecewise_constant_decay":
        return schedules.PiecewiseConstantDecay(**options)
    if kind == "cosine_decay":
        return schedules.CosineDecay(0.0, warmup_target=rate, **options)
    options = dict(options)
    return WarmedUp(rate, options.pop("warmup_steps", 0), DECAYS[kind](rate, **options))
