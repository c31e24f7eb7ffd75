"""Support for Hugging Face Transformers: recognizes its models, and reads configs and files.

Nothing here imports transformers, which is optional.
"""

import copy
import json
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradmesh.torch_export.patching import patched

# These libraries call eval() when they load a model. timm and torchvision do not.
_LOADING_IN_EVALUATION = {"transformers", "sentence_transformers", "peft", "diffusers"}
# transformers sets this attribute on each module of its models, and on each parameter that it
# loads.
_HF_INITIALIZED = "_is_hf_initialized"
_WEIGHT_FILES = (
    "model.safetensors",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model-*-of-*.bin",
)


def is_model(module: nn.Module) -> bool:
    """Returns whether `module` is a transformers PreTrainedModel."""
    # If the library has not been imported, no module is one of its models.
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


@contextmanager
def masks_without_vmap() -> Iterator[None]:
    """Makes transformers build custom attention masks by broadcasting, as it does its usual ones.

    A trace cannot hold torch.vmap. The comparison with the module shows that the masks agree.
    """
    library: Any = sys.modules.get("transformers.masking_utils")
    if not hasattr(library, "_non_vmap_expansion_sdpa"):
        yield
        return

    def broadcasting(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def mask(*positions: torch.Tensor) -> torch.Tensor:
            shape = [each.shape[0] for each in positions]
            return function(*library._non_vmap_expansion_sdpa(*positions)).expand(shape)

        return mask

    with patched(library, _vmap_expansion_sdpa=broadcasting, TransformGetItemToIndex=nullcontext):
        yield


def is_stock_model(module: nn.Module) -> bool:
    """Returns whether transformers defines the module's class, with or without PEFT around it."""
    if _package_of(module) == "peft" and callable(
        unwrap := getattr(module, "get_base_model", None)
    ):
        module = unwrap()
    return _package_of(module) == "transformers"


def _package_of(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


def loads_in_evaluation(module: nn.Module) -> bool:
    """Returns whether the module is, or is part of, a model whose loader calls eval()."""
    return (
        _package_of(module) in _LOADING_IN_EVALUATION
        or is_model(module)
        or _HF_INITIALIZED in vars(module)
    )


def was_built_from_config(module: nn.Module) -> bool:
    """Returns whether the module is, or is part of, a transformers model that was never loaded."""
    configs = [part.config for part in module.modules() if hasattr(part, "config")]
    paths = [getattr(config, "_name_or_path", None) for config in configs]
    is_marked = any(hasattr(parameter, _HF_INITIALIZED) for parameter in module.parameters())
    return set(paths) == {""} and not is_marked


def loaded_files(module: nn.Module, names: Collection[str], prefix: str = "") -> list[Path]:
    """Returns the files from which from_pretrained loaded any of the named parameters."""
    config = getattr(module, "config", None)
    if getattr(config, "_name_or_path", None) and any(
        name in names and hasattr(parameter, _HF_INITIALIZED)
        for name, parameter in module.named_parameters(prefix)
    ):
        folder = folder_of(config)
        found = (sorted(folder.glob(pattern)) for pattern in _WEIGHT_FILES if folder)
        return next(filter(None, found), [])
    return [
        file
        for name, child in module.named_children()
        for file in loaded_files(child, names, f"{prefix}.{name}" if prefix else name)
    ]


def folder_of(config: Any) -> Path | None:
    """Returns the folder that a config was loaded from, or its folder in the hub's local cache."""
    if (folder := Path(config._name_or_path)).is_dir():
        return folder.absolute()
    from huggingface_hub import try_to_load_from_cache

    # A local path that no longer exists raises ValueError, since it is not a valid hub name.
    with suppress(ValueError):
        revision = getattr(config, "_commit_hash", None)
        cached = try_to_load_from_cache(config._name_or_path, "config.json", revision=revision)
        if isinstance(cached, str):
            return Path(cached).parent
    return None


@contextmanager
def without_caches(module: nn.Module) -> Iterator[None]:
    """Temporarily turns off the key-value caches of the transformers models in `module`."""
    with ExitStack() as undo:
        for part in filter(is_model, module.modules()):
            if getattr(part.config, "use_cache", False):
                undo.callback(setattr, part.config, "use_cache", True)
                setattr(part.config, "use_cache", False)  # noqa: B010
        yield


def attachments(module: Any) -> dict[str, str]:
    """Returns the config files that from_pretrained needs beside the weights, as text by name."""
    if not is_model(module):
        return {}
    config = copy.deepcopy(module.config)
    config.architectures = [type(module).__name__]
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = torch.float32
    # transformers leaves a local path in each nested config, which must not be published.
    published = json.loads(
        config.to_json_string(),
        object_hook=lambda options: {k: v for k, v in options.items() if k != "_name_or_path"},
    )
    files = {"config.json": json.dumps(published, indent=2) + "\n"}
    if module.can_generate() and module.generation_config is not None:
        files["generation_config.json"] = module.generation_config.to_json_string()
    return files


def class_names(module: nn.Module) -> list[str]:
    """Returns `id2label` as a list, from the module or from the only classifier inside it."""
    configs: list[Any] = [part.config for part in filter(is_model, module.modules())]
    named = []
    for config in configs[:1] if is_model(module) else configs:
        given = {int(number): str(name) for number, name in (config.id2label or {}).items()}
        placeholders = [f"LABEL_{number}" for number in range(len(given))]
        names = [given.get(number, name) for number, name in enumerate(placeholders)]
        # Every config defaults to these two labels, even if its model has no head.
        if names != ["LABEL_0", "LABEL_1"] and names not in named:
            named.append(names)
    return named[0] if len(named) == 1 else []


def computed_buffer(module: nn.Module, name: str) -> torch.Tensor | None:
    """Initializes a non-persistent buffer that is on the meta device, as from_pretrained would.

    Returns None if the model's initializer does not compute the buffer, or cannot safely be run.
    """
    *path, attribute = name.split(".")
    owners: list[Any] = [module.get_submodule(".".join(path[:n])) for n in range(len(path) + 1)]
    owner, models = owners[-1], list(filter(is_model, owners))
    # The initializer would overwrite any tensor of the owner that is not on the meta device.
    if not models or not all(x.is_meta for x in (*owner.parameters(), *owner.buffers())):
        return None
    original = owner._buffers[attribute]
    dtype = torch.float32 if original.is_floating_point() else original.dtype
    # The buffer is initialized from zeros and from ones. Equal results show that it was computed.
    results = [torch.full(original.shape, start, dtype=dtype, device="cpu") for start in (0, 1)]
    try:
        for result in results:
            owner._buffers[attribute] = result
            with torch.device("cpu"):
                models[-1]._init_weights(owner)
    finally:
        owner._buffers[attribute] = original
    return results[0] if torch.equal(*results) else None
