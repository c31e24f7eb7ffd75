"""What the models of the transformers library need beyond other modules."""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


def _is_model(module: nn.Module) -> bool:
    # If the library has not been imported, no module is one of its models.
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


@contextmanager
def without_caches(module: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for part in filter(_is_model, module.modules()):
            if getattr(part.config, "use_cache", False):
                undo.callback(setattr, part.config, "use_cache", True)
                setattr(part.config, "use_cache", False)  # noqa: B010
        yield


def attachments(module: Any) -> dict[str, str]:
    """The names and texts of the files that from_pretrained reads beside the weights."""
    if not _is_model(module):
        return {}
    config = copy.deepcopy(module.config)
    config.architectures = [type(module).__name__]
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = torch.float32
    files = {"config.json": config.to_json_string()}
    if module.can_generate() and module.generation_config is not None:
        files["generation_config.json"] = module.generation_config.to_json_string()
    return files


def computed_buffer(module: nn.Module, name: str) -> torch.Tensor | None:
    """Computes a buffer of the meta device that no file holds, as from_pretrained would."""
    *path, attribute = name.split(".")
    owners: list[Any] = [module.get_submodule(".".join(path[:n])) for n in range(len(path) + 1)]
    owner, models = owners[-1], list(filter(_is_model, owners))
    # Initialising would overwrite any tensor that is real.
    if not models or not all(x.is_meta for x in (*owner.parameters(), *owner.buffers())):
        return None
    original = owner._buffers[attribute]
    dtype = torch.float32 if original.is_floating_point() else original.dtype
    # Results that do not depend on what was there before have been computed.
    results = [torch.full(original.shape, start, dtype=dtype, device="cpu") for start in (0, 1)]
    try:
        for result in results:
            owner._buffers[attribute] = result
            with torch.device("cpu"):
                models[-1]._init_weights(owner)
    finally:
        owner._buffers[attribute] = original
    return results[0] if torch.equal(*results) else None
