"""The Python client of the gradmesh training service."""

import importlib
from typing import TYPE_CHECKING

from gradmesh.errors import (
    AccessError,
    BadInputError,
    ClusterError,
    ExportError,
    GradmeshError,
    JobFailedError,
    LimitError,
)
from gradmesh.job import Job, Model
from gradmesh.tokens import Tokens

__all__ = [
    "AccessError",
    "BadInputError",
    "Client",
    "ClusterError",
    "ExportError",
    "ExportedModel",
    "GradmeshError",
    "Job",
    "JobFailedError",
    "LimitError",
    "Model",
    "Result",
    "Status",
    "Tokens",
    "check",
    "export_torch",
    "from_keras",
    "load_keras_weights",
    "run",
]

if TYPE_CHECKING:
    from gradmesh.client import Client
    from gradmesh.keras_import import from_keras, load_keras_weights
    from gradmesh.local import check, run
    from gradmesh.status import Result, Status
    from gradmesh.torch_export import ExportedModel, export_torch
else:
    # What is optional or slow to import is loaded on first use.
    _MODULES = {
        "Client": "client",
        "ExportedModel": "torch_export",
        "Result": "status",
        "Status": "status",
        "check": "local",
        "export_torch": "torch_export",
        "from_keras": "keras_import",
        "load_keras_weights": "keras_import",
        "run": "local",
    }
    _EXTRAS = {"torch_export": "torch", "keras_import": "keras"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        except ModuleNotFoundError as error:
            if extra := _EXTRAS.get(_MODULES[name]):
                error.add_note(f"gradmesh.{name} needs the extra gradmesh[{extra}]")
            raise

    def __dir__() -> list[str]:
        return __all__
