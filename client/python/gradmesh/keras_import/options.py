"""Copies the options of a Keras object into a job, and refuses those that the job lacks.

Only options that are known to be supported or irrelevant are accepted. An option that a later
version of Keras adds is therefore refused when it is set, and never silently ignored.
"""

import inspect
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gradmesh.keras_import.review import Review
from gradmesh.v1 import rules_pb2

type Options = dict[str, Any]

# A subclass may override these methods and still compute what its base class does.
_SETUP_METHODS = {"__init__", "get_config", "from_config"}
# Setting one of these methods on an instance counts as an override. Keras itself sets others on its
# instances, such as `build`.
_NEVER_PATCHED = {
    *("call", "train_step", "test_step", "predict_step", "compute_loss", "compute_metrics"),
    *("update_step", "apply", "apply_gradients"),
}


def stock_class(thing: object) -> type:
    """Returns the object's nearest base class that is defined by Keras."""
    own = (cls for cls in type(thing).__mro__ if cls.__module__.partition(".")[0] == "keras")
    return next(own, type(thing))


def refuse_overrides(thing: object, review: Review) -> None:
    """Refuses a subclass or an object that replaces any behaviour of Keras's class."""
    stock = stock_class(thing)
    classes = type(thing).__mro__
    replaced = {
        name
        for cls in classes[: classes.index(stock)]
        for name, member in vars(cls).items()
        if hasattr(stock, name) and (callable(member) or isinstance(member, property))
    }
    replaced |= _NEVER_PATCHED & vars(thing).keys()
    if names := sorted(replaced - _SETUP_METHODS):
        review.refuse(f"it overrides {', '.join(names)} of Keras's {stock.__name__}")


def config_of(thing: Any, review: Review) -> Options:
    """Returns the config of the object's Keras base class, without a subclass's additions."""
    stock: Any = stock_class(thing)
    try:
        with warnings.catch_warnings():
            # Keras warns that a lambda is unsafe to save, but nothing is saved here.
            warnings.simplefilter("ignore")
            return dict(stock.get_config(thing))
    except (NotImplementedError, TypeError):
        review.refuse("one of its options is a custom object that has no get_config")
        return {}


def defaults_of(callee: Any) -> Options:
    """Returns the default of each parameter of a function, or of a class and its bases.

    A parameter without a default maps to None.
    """
    is_class = isinstance(callee, type)
    functions = [vars(cls).get("__init__") for cls in callee.__mro__] if is_class else [callee]
    return {
        name: None if parameter.default is parameter.empty else parameter.default
        for function in reversed(functions)
        if inspect.isfunction(function)
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
        and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }


def translate(
    given: Mapping[str, Any],
    message: Any,
    defaults: Mapping[str, Any],
    review: Review,
    ignored: Collection[str] = (),
) -> Options:
    """Returns the options in `given` that are fields of the descriptor `message`.

    Any other option is refused unless it has its value in `defaults` or is listed in `ignored`.
    """
    kept = {}
    for name, original in given.items():
        if name in ignored:
            continue
        value = plain(original)
        field = message.fields_by_name.get(name) if message else None
        if field is None:
            # An option with no known default is assumed to default to None or False.
            is_off = value is None or value is False
            if not (value == plain(defaults[name]) if name in defaults else is_off):
                review.refuse(f"{name}={_brief(value)} is not supported")
        elif (choices := _choices(field)) and value not in choices:
            review.refuse(f"{name}={_brief(value)} is not supported; use {' or '.join(choices)}")
        elif value is not None:
            kept[name] = value
    return kept


def plain(value: Any) -> Any:
    """Converts tuples and NumPy values to Python lists and numbers."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def name_of(thing: Any) -> str:
    return str(getattr(thing, "__name__", type(thing).__name__))


def _choices(field: Any) -> list[str]:
    return list(field.GetOptions().Extensions[rules_pb2.rule].one_of.split())


def _brief(value: Any) -> str:
    if isinstance(value, Mapping) and "class_name" in value:
        return str(value["class_name"])
    return repr(value)
