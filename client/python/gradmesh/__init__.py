"""The Python client of the gradmesh training service."""

from typing import TYPE_CHECKING

from gradmesh.errors import ExportError

__all__ = ["ExportError", "ExportedModel", "export_torch"]

if TYPE_CHECKING:
    from gradmesh.torch_export import ExportedModel, export_torch
else:
    # PyTorch is optional and slow to import, so what needs it is loaded on first use.
    def __getattr__(name: str) -> object:
        if name not in ("ExportedModel", "export_torch"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from gradmesh import torch_export

        return getattr(torch_export, name)
