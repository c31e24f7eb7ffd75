"""Counts the PyTorch calls of an eager run, to tell whether two runs took equivalent paths."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

# These functions only read sizes, or create, move and resample elements. Any effect of theirs shows
# on arbitrary values, whereas that of `clamp` may show on few and that of `detach` on none.
_PLAIN = frozenset(
    """__get__ __getitem__ __len__ arange cat clone contiguous dim expand flatten float full
    interpolate narrow new_full new_ones new_zeros numel ones pad permute repeat reshape roll size
    split squeeze stack to transpose unflatten unsqueeze view zeros""".split()  # noqa: SIM905
)


# These functions act on few values or only on gradients, so their numbers are compared too.
_SUBTLE = re.compile("clamp.*|clip.*|detach.*|hardtanh.*|threshold.*|nan_to_num.*")


class CallCounter(TorchFunctionMode):
    """Counts the calls whose effect a comparison of results could miss."""

    def __init__(self, only_subtle: bool) -> None:
        super().__init__()
        self._only_subtle = only_subtle
        self.calls: Counter[object] = Counter()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if _SUBTLE.fullmatch(name):
            limits = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, float)]
            self.calls[name, *limits] += 1
        elif name not in _PLAIN and not self._only_subtle:
            self.calls[name] += 1
        return func(*args, **kwargs or {})
