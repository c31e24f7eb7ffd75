"""Maps checkpoint keys to a module's tensor names as from_pretrained does, for `weights`."""

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradmesh.torch_export.hugging_face import folder_of

# This matches what PEFT, torch.compile and parametrizations add to the name of a wrapped tensor.
_WRAPPING = re.compile(
    r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+|token_adapter|_orig_mod)\."
    r"|(?<![^.])parametrizations\.(?=[^.]+\.original$)|\.original$"
)
# These are legacy suffixes. Reversing transformers' renamings does not produce them, and the last
# two also occur in plain modules.
_LEGACY_SUFFIXES = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


def unwrapped(name: str) -> str:
    return _WRAPPING.sub("", name)


def spellings(name: str) -> list[str]:
    """Returns `name` without its wrappers, followed by its legacy forms."""
    plain = unwrapped(name)
    old = [
        plain.removesuffix(new) + old
        for new, old in _LEGACY_SUFFIXES.items()
        if plain.endswith(new)
    ]
    return [plain, *old]


def under_one_prefix(
    shapes: Mapping[str, tuple[int, ...]], offered: Mapping[str, tuple[int, ...]]
) -> dict[str, str]:
    """Maps names to keys, by adding or dropping the one prefix that matches the most tensors.

    That covers a module nested in another, and a checkpoint of a wrapper, such as DDP's "module.".
    If prefixes tie, nothing is matched.
    """
    matches: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name, shape in shapes.items():
        for prefix, rest in _splits(name):
            if offered.get(rest) == shape:
                matches[prefix, ""][name] = rest
    for key, shape in offered.items():
        for prefix, rest in _splits(key):
            if shapes.get(rest) == shape:
                matches["", prefix][rest] = key
    most = max(map(len, matches.values()), default=0)
    best = [each for each in matches.values() if len(each) == most]
    return best[0] if len(best) == 1 else {}


def _splits(name: str) -> list[tuple[str, str]]:
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
    return [(name[:start], name[start:]) for start in starts]


class TransformersModel:
    """A transformers model at `path` in the exported module, with its rules for loading."""

    def __init__(self, model: Any, path: str) -> None:
        self._model = model
        # Maps transformers' name for a tensor to the module's names. PEFT keeps two copies of a
        # head.
        self._names: dict[str, list[str]] = defaultdict(list)
        for name in model.state_dict(keep_vars=True):
            self._names[unwrapped(name)].append(f"{path}.{name}" if path else name)

    @classmethod
    def all_in(cls, module: nn.Module, path: str = "") -> Iterator["TransformersModel"]:
        """Yields the outermost transformers models, whose rules cover the models inside them."""
        modeling = sys.modules.get("transformers.modeling_utils")
        if modeling is not None and isinstance(module, modeling.PreTrainedModel):
            yield cls(module, path)
            return
        for name, child in module.named_children():
            yield from cls.all_in(child, f"{path}.{name}" if path else name)

    @property
    def names(self) -> set[str]:
        return {name for names in self._names.values() for name in names}

    def load_priority(self, path: Path | None) -> tuple[bool, ...]:
        """Ranks this model among several that fit the checkpoint at `path`. The greatest loads it.

        A model that was never loaded ranks first, then the one loaded from `path`, then a trainable
        one. A frozen teacher from elsewhere therefore keeps its values if a student fits.
        """
        if getattr(self._model, "_weight_conversions", None) is None:
            return (True,)
        source = folder_of(self._model.config)
        is_source = bool(
            path and source and source.resolve() in (path.resolve(), path.resolve().parent)
        )
        is_trained = any(each.requires_grad for each in self._model.parameters())
        return False, is_source, is_source or is_trained

    def likely_keys(self) -> set[str]:
        """Returns the keys that a checkpoint of this model or of its base model could have."""
        transforms = [each.reverse_transform() for each in reversed(self._transforms(legacy=False))]
        keys = set()
        for name in self._names:
            saved = name
            for transform in transforms:
                saved = transform.rename_source_key(saved)[0]
            for key in (*spellings(name), *spellings(saved)):
                prefix = self._model.base_model_prefix + "."
                keys |= {key, key.removeprefix(prefix) if key.startswith(prefix) else prefix + key}
        return keys

    def renamed(self, keys: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yields (name in the module, key) for each key that loads without conversion."""
        for key, target, converter, _ in self._targets(keys):
            if converter is None:
                yield from ((name, key) for name in self._names[target])

    def converted(
        self, keys: Iterable[str], read: Callable[[str], torch.Tensor]
    ) -> tuple[dict[str, torch.Tensor], set[str]]:
        """Returns the tensors that transformers fuses, splits or permutes, and the keys used."""
        pending: dict[str, Any] = {}
        used = set()
        for key, target, converter, pattern in self._targets(keys):
            if converter is not None:
                if target not in pending:
                    pending[target] = copy.deepcopy(converter)
                pending[target].add_tensor(target, key, pattern, partial(read, key))
                used.add(key)
        tensors: dict[str, Any] = {}
        for target, converter in pending.items():
            results = converter.convert(target, model=self._model, config=self._model.config)
            for result, value in results.items():
                tensor = value[0] if isinstance(value, list) else value
                tensors.update(dict.fromkeys(self._names.get(result, ()), tensor))
        return tensors, used

    def _transforms(self, legacy: bool) -> list[Any]:
        """Returns the model's renamings and converters. transformers before version 5 has none."""
        mapping: Any = sys.modules.get("transformers.conversion_mapping")
        return (
            mapping.get_model_conversion_mapping(self._model, add_legacy=legacy) if mapping else []
        )

    def _targets(self, keys: Iterable[str]) -> Iterator[tuple[str, str, Any, str | None]]:
        """Yields (key, target name, converter, pattern) for each key that the model loads."""
        transforms = self._transforms(legacy=True)
        converters = [each for each in transforms if hasattr(each, "operations")]
        renamings = [each for each in transforms if not hasattr(each, "operations")]
        # Keys are sorted as in transformers, since grouped renamings and lists of experts depend on
        # the order.
        for key in sorted(keys, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(9), key)):
            name, converter, pattern = key, None, None
            for renaming in renamings:
                name = renaming.rename_source_key(name)[0]
            for each in converters:
                name, pattern = each.rename_source_key(name)
                if pattern is not None:
                    converter = each
                    break
            if target := self._with_or_without_prefix(name):
                yield key, target, converter, pattern
            elif target := self._with_or_without_prefix(key):
                yield key, target, None, None

    def _with_or_without_prefix(self, name: str) -> str | None:
        prefix = self._model.base_model_prefix + "."
        stripped = [name.removeprefix(prefix)] if name.startswith(prefix) else []
        return next(
            (each for each in (*stripped, prefix + name, name) if each in self._names), None
        )
