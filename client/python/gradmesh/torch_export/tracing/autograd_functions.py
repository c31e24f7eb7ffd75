"""Traces the backward passes that a module writes in Python: autograd.Function, and tensor hooks.

Each backward pass is traced right after its forward pass, on placeholders for the gradients. Two
custom operators mark where it starts and ends, and `backward_graph` cuts it out of the trace again.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import FunctionCtx, _is_setup_context_defined, _SingleLevelFunction
from torch.nn.modules._functions import BackwardHookFunction
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from gradmesh.errors import ExportError
from gradmesh.torch_export.tracing.custom_operators import define

_MARKERS: dict[str, Callable[..., Any]] = {
    "incoming_gradient(Tensor result) -> Tensor": lambda result: result.new_empty(result.shape),
    "custom_gradient(Tensor[] results, Tensor[] inputs, Tensor[] incoming, Tensor[] outgoing, "
    "str name) -> Tensor[]": lambda results, *_: [x.new_empty(x.shape) for x in results],
    "hooked(Tensor x, Tensor replacement) -> Tensor": lambda x, _: x.new_empty(x.shape),
}
for _schema, _shapes in _MARKERS.items():
    define(_schema, _shapes)
fx.node.has_side_effect(torch.ops.gradmesh.hooked.default)


class _Context(FunctionCtx):
    """Stands in for the `ctx` that autograd gives a Function."""

    def __init__(self, arguments: Sequence[object]) -> None:
        self.needs_input_grad = tuple(map(_needs_gradient, arguments))
        self.to_save = self.dirty_tensors = self.non_differentiable = ()

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        return tuple(self.to_save)

    # PyTorch still accepts this older name.
    saved_variables = saved_tensors


class _InBackward(TorchFunctionMode):
    """Refuses a backward pass that uses autograd itself, and keeps its numbers visible.

    Tracing hides a number that becomes a tensor in a constant. As the argument of `full`, the
    number lets `linearity` see that `gradient[mask] = 0` is linear.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        is_grad = getattr(func, "__self__", None) is Tensor.grad
        if is_grad or func in (torch.autograd.backward, torch.autograd.grad, Tensor.backward):
            raise ExportError(
                f"the backward pass of {self._name} uses autograd itself, which a Program cannot "
                "do; compute the gradients with tensor operations, and return them"
            )
        kwargs = kwargs or {}
        if func is Tensor.__setitem__ and isinstance(args[2], int | float):
            args = (*args[:2], args[0].new_full((), args[2]))
        elif func is torch.tensor and len(args) == 1 and isinstance(args[0], int | float):
            return torch.full((), args[0], **kwargs)
        return func(*args, **kwargs)


@contextmanager
def tracing_backward_passes() -> Iterator[None]:
    """Intercepts Function.apply in this thread, also where a module has kept a reference to it."""
    thread = threading.get_ident()

    def apply(function: Any, *arguments: Any) -> Any:
        if threading.get_ident() != thread or not torch.is_grad_enabled():
            return super(_SingleLevelFunction, function).apply(*arguments)
        if function is CheckpointFunction and any(map(_needs_gradient, arguments)):
            # The job's plan decides what is computed again, and the gradients are the same.
            return arguments[0](*arguments[2:])
        if function is BackwardHookFunction:
            raise ExportError(
                "a Program cannot hold a module's backward hook; remove it for the export, or "
                "register a hook on the tensor in `forward`"
            )
        return _trace_function(function, arguments)

    # Function.apply ends in this class's method, which the class inherits from C++.
    _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del _SingleLevelFunction.apply  # type: ignore[attr-defined]


def _needs_gradient(item: object) -> bool:
    return isinstance(item, Tensor) and item.requires_grad


def _trace_function(function: Any, arguments: Sequence[Any]) -> Any:
    context = _Context(arguments)
    # The forward pass may write to an input, so it gets copies that have no history.
    copies = tuple(x.detach().clone() if _needs_gradient(x) else x for x in arguments)
    with torch.no_grad():
        if _is_setup_context_defined(function.setup_context):  # type: ignore[no-untyped-call]
            returned = function.forward(*copies)
            function.setup_context(context, copies, returned)
        else:
            returned = function.forward(context, *copies)
    outputs = list(returned) if isinstance(returned, tuple) else [returned]
    differentiable = [
        n
        for n, x in enumerate(outputs)
        if isinstance(x, Tensor)
        and (x.is_floating_point() or x.is_complex())
        and not _is_among(x, context.non_differentiable)
    ]
    if not (differentiable and any(context.needs_input_grad)):
        return returned

    def backward(incoming: list[Tensor]) -> Any:
        gradients = [torch.zeros_like(x) if isinstance(x, Tensor) else None for x in outputs]
        for n, gradient in zip(differentiable, incoming, strict=True):
            gradients[n] = gradient
        is_vjp = function.vjp is not torch.autograd.Function.vjp
        return (function.vjp if is_vjp else function.backward)(context, *gradients)

    results = [outputs[n] for n in differentiable]
    attached = _with_backward(results, arguments, backward, function.__name__)
    for n, old, new in zip(differentiable, results, attached, strict=True):
        written = [x for x, copy in zip(arguments, copies, strict=True) if copy is old]
        is_dirty = _is_among(old, context.dirty_tensors)
        outputs[n] = written[0].copy_(new) if is_dirty and written else new
    return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def _is_among(x: Tensor, others: Sequence[object]) -> bool:
    return any(x is other for other in others)


def _with_backward(
    results: list[Tensor], arguments: Sequence[Any], backward: Callable[..., Any], name: str
) -> list[Tensor]:
    """Returns `results` as tensors whose gradients `backward` turns into those of `arguments`."""
    inputs, outgoing = [], []
    with torch.no_grad():
        incoming = [torch.ops.gradmesh.incoming_gradient(x) for x in results]
        with _InBackward(name):
            # The backward pass may write to its gradients, while `incoming` must stay as it is.
            returned = backward([gradient.clone() for gradient in incoming])
        gradients = returned if isinstance(returned, tuple) else (returned,)
        if len(gradients) < len(arguments) or any(
            each is not None for each in gradients[len(arguments) :]
        ):
            raise ExportError(
                f"the backward pass of {name} must return a gradient or None for each of its "
                f"{len(arguments)} inputs, but returns {len(gradients)}"
            )
        for x, gradient in zip(arguments, gradients, strict=False):
            if _needs_gradient(x) and gradient is not None:
                inputs.append(x)
                outgoing.append(_summed_like(gradient, x))
    if not inputs:
        return [x.detach() for x in results]
    attached: list[Tensor] = torch.ops.gradmesh.custom_gradient(
        results, inputs, incoming, outgoing, name
    )
    return attached


def _summed_like(gradient: Tensor, x: Tensor) -> Tensor:
    """Sums over the dimensions along which `x` was broadcast, and casts, as autograd does."""
    if extra := gradient.dim() - x.dim():
        gradient = gradient.sum(list(range(extra)))
    ones = [d for d, size in enumerate(x.shape) if isinstance(size, int) and size == 1]
    return (gradient.sum(ones, keepdim=True) if ones else gradient).to(x.dtype)


def register_hook(x: Tensor, hook: Callable[[Tensor], Tensor | None]) -> object:
    """Stands in for Tensor.register_hook. `redirect_hooked_tensors` completes the work."""
    if x.is_leaf:
        raise ExportError("a Program cannot hold a hook on the gradient of a parameter or an input")

    def backward(incoming: list[Tensor]) -> Tensor:
        changed = hook(incoming[0])
        return incoming[0] if changed is None else changed

    (replacement,) = _with_backward([x.detach()], [x], backward, "a hook")
    torch.ops.gradmesh.hooked(x, replacement)
    return _Handle()


class _Handle:
    def remove(self) -> None:
        raise ExportError("a Program cannot hold a hook that `forward` removes again")


def redirect_hooked_tensors(traced: fx.GraphModule) -> None:
    """Makes the later uses of each tensor that has a hook read its replacement."""
    for module in traced.modules():
        if not isinstance(module, fx.GraphModule):
            continue
        hooked = torch.ops.gradmesh.hooked.default
        for marker in module.graph.find_nodes(op="call_function", target=hooked):
            x, replacement = marker.args
            earlier = [
                user for user in x.users if user < marker and user is not replacement.args[0]
            ]
            if x.op == "placeholder" or any(map(_passes_gradient, earlier)):
                raise ExportError(
                    "a hook on a gradient must be registered before its tensor is used, and only "
                    "once for each tensor"
                )
            for user in [user for user in x.users if user > marker]:
                user.replace_input_with(x, replacement)
            module.graph.erase_node(marker)


def _passes_gradient(node: fx.Node) -> bool:
    if node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
        return bool(node.args[0])
    result = node.meta.get("val")
    is_discrete = isinstance(result, Tensor) and not result.is_floating_point()
    return not is_discrete and node.target not in (
        torch.ops.aten.detach.default,
        torch.ops.aten.sym_size.int,
    )
