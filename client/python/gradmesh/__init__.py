"""The Python client of gradmesh, a distributed training service.

You describe training as a `Job`: a model, its data, the losses and an optimizer. gradmesh's C++
engine then runs the training loop in one or more processes, which are called ranks. No Python runs
there, so a PyTorch module is exported as a graph first:

    job = gradmesh.Job(
        model=gradmesh.export_torch(module, {"x": example_batch}),
        data={"train": {"x": x, "y": y}},
        losses={"label": "y", "loss": "mse"},
        optimizer={"adamw": {"learning_rate": 1e-3}, "convention": "torch"},
        train={"batch_size": 32, "epochs": 3},
    )
    result = gradmesh.run(job, ranks=2)
    module.load_state_dict(result.state_dict())

`run` trains on this host, `check` only plans, and `Client` submits jobs to a cluster. `Tokens`
feeds text through a Hugging Face tokenizer, and `from_keras` makes a job of a Keras model. The
manual starts at docs/python.md.

The modules, by their part in this:

    Describing a job: job, job_file, tokens, paths.
    Reading files: s3, weights.
    Converting a model: torch_export, and keras_models, which uses keras_import or keras_export.
    Writing in-memory data and models to files for the engine: staging.
    Running on this host: local, which starts the `gradmesh` program through executable and
        exec_with_parent.
    Running on a cluster: client, which uses settings, connection, job_inputs, uploads, remote_files
        and logs.
    Reporting: status, progress, errors.
    Generated from proto/: v1.
"""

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
from gradmesh.s3 import S3Path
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
    "S3Path",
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
    from gradmesh.keras_models import from_keras, load_keras_weights
    from gradmesh.local import check, run
    from gradmesh.status import Result, Status
    from gradmesh.torch_export import ExportedModel, export_torch
else:
    # These names are imported on first use, since their modules are slow to load or need optional
    # packages.
    _MODULES = {
        "Client": "client",
        "ExportedModel": "torch_export",
        "Result": "status",
        "Status": "status",
        "check": "local",
        "export_torch": "torch_export",
        "from_keras": "keras_models",
        "load_keras_weights": "keras_models",
        "run": "local",
    }
    _EXTRAS = {"torch_export": "torch", "keras_models": "keras"}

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
