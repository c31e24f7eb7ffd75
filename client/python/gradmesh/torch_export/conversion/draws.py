"""Translates PyTorch's random operators to arithmetic on `gradmesh.random`, for `convert`.

That operator draws uniform or normal numbers by the seed, the step, the node and the position in
the global batch. Whatever is computed from them is therefore the same on any mesh.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from gradmesh.torch_export.conversion.graph import Graph, Value
from gradmesh.torch_export.conversion.operators import Call, Translation
from gradmesh.torch_export.sizes import ONE, Shape

# A uniform draw is the middle of one of the intervals of this width between 0 and 1.
_SPACING = 2.0**-23
# SELU's lowest value, which alpha dropout gives to the elements that it drops.
_SELU_FLOOR = -1.7580993408473766
# Each try at a gamma sample fails with a probability below 0.05, and so all with less than 2e-8.
_GAMMA_TRIES = 6


@dataclass(frozen=True)
class _Term:
    """A value of the graph with Python's operators. An operand may also be a number or a size."""

    graph: Graph
    value: Value

    def apply(
        self, op: str, dtype: torch.dtype | None = None, shape: Shape | None = None, **others: Any
    ) -> "_Term":
        """Adds an ATen node. By default, its result has this type and the broadcast shape."""
        arguments = {"self": self.value}
        arguments |= {name: x.value if isinstance(x, _Term) else x for name, x in others.items()}
        if shape is None:
            shape = _broadcast([x.shape for x in arguments.values() if isinstance(x, Value)])
        result = dtype or self.value.dtype, shape
        return _Term(self.graph, self.graph.add(f"aten.{op}", result, **arguments))

    def to(self, dtype: torch.dtype) -> "_Term":
        return _Term(self.graph, self.graph.cast(self.value, dtype))

    def log(self) -> "_Term":
        return self.apply("log.default")

    def floor(self) -> "_Term":
        return self.apply("floor.default")

    def where(self, chosen: "_Term", other: "_Term") -> "_Term":
        arguments = {"condition": self.value, "self": chosen.value, "other": other.value}
        result = chosen.value.dtype, _broadcast([x.shape for x in arguments.values()])
        return _Term(self.graph, self.graph.add("aten.where.self", result, **arguments))

    def _combined(self, op: str, other: Any, neutral: int) -> "_Term":
        if isinstance(other, _Term):
            other = other.to(self.value.dtype)
        elif other == neutral:
            return self
        return self.apply(f"{op}.Tensor", other=other)

    def affine(self, scale: Any, shift: Any = 0) -> "_Term":
        return self._combined("mul", scale, 1)._combined("add", shift, 0)

    def __add__(self, other: Any) -> "_Term":
        return self._combined("add", other, 0)

    def __sub__(self, other: Any) -> "_Term":
        return self._combined("sub", other, 0)

    def __mul__(self, other: Any) -> "_Term":
        return self._combined("mul", other, 1)

    def __truediv__(self, other: Any) -> "_Term":
        return self._combined("div", other, 1)

    def __neg__(self) -> "_Term":
        return self.apply("neg.default")

    def __gt__(self, other: Any) -> "_Term":
        overload = "Tensor" if isinstance(other, _Term) else "Scalar"
        return self.apply(f"gt.{overload}", torch.bool, other=other)


def _broadcast(shapes: list[Shape]) -> Shape:
    ndim = max(map(len, shapes))
    padded = [(ONE,) * (ndim - len(shape)) + shape for shape in shapes]
    return tuple(next((n for n in sizes if n != 1), ONE) for sizes in zip(*padded, strict=True))


def _draw(call: Call, distribution: str, shape: Shape | None = None) -> _Term:
    """Draws float32 numbers, by default one for each element of the call's result."""
    graph, shape = call.graph, call.type[1] if shape is None else shape
    place = graph.next_place(("gradmesh.random", distribution, shape))
    arguments = {"distribution": distribution, "size": shape, "place": place}
    return _Term(graph, graph.add("gradmesh.random", (torch.float32, shape), **arguments))


def _real(call: Call, distribution: str) -> _Term:
    """Draws in the type in which the call's arithmetic is done: float32, or float64."""
    is_wide = call.type[0] == torch.float64
    return _draw(call, distribution).to(torch.float64 if is_wide else torch.float32)


def _fine_uniform(call: Call, shape: Shape | None = None) -> _Term:
    """Draws float64 numbers with 46 random bits, enough to choose evenly among many things."""
    coarse, fine = (_draw(call, "uniform", shape).to(torch.float64) for _ in range(2))
    return coarse + (fine - 0.5) * _SPACING


def _given(call: Call, name: str, default: float | None = None) -> Any:
    """Returns a parameter of the distribution. No gradient reaches one that is a tensor."""
    item = call.arguments.get(name)
    if isinstance(item, Value):
        return _Term(call.graph, call.graph.detach(item))
    return default if item is None else item


def _uniform(call: Call) -> _Term:
    low, high, dtype = _given(call, "from", 0), _given(call, "to", 1), call.type[0]
    fraction = _real(call, "uniform")
    if dtype in (torch.float16, torch.bfloat16):
        # Rounding to 16 bits must not reach the upper end.
        fraction = fraction.apply("clamp_max.default", max=1 - torch.finfo(dtype).eps / 2)
    return fraction.affine(high - low, low)


def _normal(call: Call) -> _Term:
    return _real(call, "normal").affine(_given(call, "std", 1), _given(call, "mean", 0))


def _integers(call: Call, low: Any, high: Any) -> _Term:
    count = high - low
    # A Program's integers have 64 bits, which the width of the whole int64 range exceeds.
    count = float(count) if isinstance(count, int) else count
    return _fine_uniform(call).affine(count).floor().to(torch.int64).affine(1, low)


def _random(call: Call) -> _Term:
    """Serves `random_`, whose default range is all that the type holds exactly, from zero up."""
    dtype = call.type[0]
    if dtype.is_floating_point:
        end = int(2 / torch.finfo(dtype).eps) + 1
    else:
        end = 2 if dtype == torch.bool else torch.iinfo(dtype).max + 1
    return _integers(call, _given(call, "from", 0), _given(call, "to", end))


def _succeeds(call: Call, probability: Any, shape: Shape | None = None) -> _Term:
    """High draws succeed, as in `floor(rand + p)`, the other usual form of stochastic depth."""
    failing: _Term | float = -probability + 1
    return _draw(call, "uniform", shape) > failing


def _bernoulli(call: Call) -> _Term:
    return _succeeds(call, _given(call, "p" if "p" in call.arguments else "self"))


def _cauchy(call: Call) -> _Term:
    angle = (_real(call, "uniform") - 0.5) * math.pi
    return angle.apply("tan.default").affine(call["sigma"], call["median"])


def _geometric(call: Call) -> _Term:
    return (_real(call, "uniform").log() / math.log1p(-call["p"])).apply("ceil.default")


def _indices_of_largest(call: Call, scores: _Term) -> _Term:
    shape = call.type[1]
    arguments = {"self": scores.value, "k": shape[-1], "dim": -1, "largest": True, "sorted": True}
    types = [(scores.value.dtype, shape), (torch.int64, shape)]
    return _Term(call.graph, call.graph.add_node("aten.topk.default", arguments, types)[1])


def _multinomial(call: Call) -> _Term:
    weights, shape = _given(call, "self"), call.type[1]
    if not call["replacement"] or shape[-1] == 1:
        # Each class waits for an exponential time with its weight as the rate. The first ones win.
        return _indices_of_largest(call, weights / -_draw(call, "uniform", call.x.shape).log())
    bounds = weights.to(torch.float64).apply("cumsum.default", dim=-1)
    total = bounds.apply("slice.Tensor", shape=(*shape[:-1], ONE), dim=-1, start=-1)
    found = call.graph.add(
        "aten.searchsorted.Tensor",
        call.type,
        sorted_sequence=bounds.value,
        self=(_fine_uniform(call) * total).value,
        out_int32=False,
        right=True,
    )
    return _Term(call.graph, found)


def _gamma(call: Call) -> _Term:
    """Draws in float64 by Marsaglia and Tsang's method, and keeps the first accepted of its tries.

    The method needs a shape parameter of 1 or more, so it draws for `alpha + 1` and scales that.
    """
    alpha: _Term = _given(call, "self").to(torch.float64)
    centre = alpha + 2 / 3
    shape = (*call.type[1], sympy.Integer(_GAMMA_TRIES))
    d = _Term(call.graph, call.graph.reshape(centre.value, (*call.type[1], ONE)))
    normal = _draw(call, "normal", shape).to(torch.float64)
    cube = (normal / (d * 9).apply("sqrt.default") + 1).apply("pow.Tensor_Scalar", exponent=3)
    # The logarithm of a negative cube is NaN, which fails the comparison as it should.
    bound = normal * normal * 0.5 + (cube.log() - cube + 1) * d
    accepted = bound > _draw(call, "uniform", shape).to(torch.float64).log()
    one_try: dict[str, Any] = {"shape": d.value.shape, "dim": -1}
    first = accepted.to(torch.int64).apply("argmax.default", **one_try, keepdim=True)
    tried = accepted.where(cube * d, d).apply("gather.default", **one_try, index=first)
    boost = (_draw(call, "uniform").to(torch.float64).log() / alpha).apply("exp.default")
    sample = _Term(call.graph, call.graph.reshape(tried.value, call.type[1])) * boost
    return sample.apply("clamp_min.default", min=torch.finfo(torch.float64).tiny)


def _standard_gamma(call: Call) -> _Term:
    dtype = call.type[0]
    alpha: _Term = _given(call, "self")
    sample = _gamma(call).to(dtype).apply("clamp_min.default", min=torch.finfo(dtype).tiny)
    if not call.x.has_gradient:
        return sample
    # The added term is zero, and carries PyTorch's implicit reparameterization gradient.
    slope = alpha.apply("_standard_gamma_grad.default", output=sample)
    return sample + (_Term(call.graph, call.x) - alpha) * slope


def _dirichlet(call: Call) -> _Term:
    samples, limits = _gamma(call), torch.finfo(call.type[0])
    shape = (*call.type[1][:-1], ONE)
    shares = samples / samples.apply("sum.dim_IntList", shape=shape, dim=[-1], keepdim=True)
    return shares.apply("clamp.default", min=limits.tiny, max=1 - limits.eps / 2)


def _rrelu(call: Call) -> _Term:
    x, lower, upper = _Term(call.graph, call.x), call["lower"], call["upper"]
    if not call["training"]:
        return x.apply("leaky_relu.default", negative_slope=(lower + upper) / 2)
    return (x > 0).where(x, x * _real(call, "uniform").affine(upper - lower, lower))


def _alpha_dropout(call: Call, shape: Shape | None = None) -> _Term:
    x, rate = _Term(call.graph, call.x), call["p"]
    if not call["train"] or rate == 0:
        return x
    if rate == 1:
        return x * 0
    kept = _succeeds(call, 1 - rate, shape).to(call.x.dtype)
    # The scale and the shift restore a mean of 0 and a variance of 1.
    scale = ((1 - rate) * (1 + rate * _SELU_FLOOR**2)) ** -0.5
    return ((x - _SELU_FLOOR) * kept).affine(scale, scale * _SELU_FLOOR * (1 - rate))


def _channel_alpha_dropout(call: Call) -> _Term:
    return _alpha_dropout(call, call.x.shape[:2] + (ONE,) * (call.x.ndim - 2))


def _translation(recipe: Callable[[Call], _Term]) -> Translation:
    def translate(call: Call) -> Value:
        if "out" in call.arguments or call.type[0].is_complex:
            return call.refuse("with `out` or with complex numbers")
        return recipe(call).to(call.type[0]).value

    return translate


_RECIPES: dict[str, Callable[[Call], _Term]] = {
    "rand rand_like uniform": _uniform,
    "normal normal_functional randn randn_like": _normal,
    "randint randint_like": lambda c: _integers(c, _given(c, "low", 0), _given(c, "high")),
    "random": _random,
    "randperm": lambda call: _indices_of_largest(call, _fine_uniform(call)),
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "exponential": lambda call: _real(call, "uniform").log() / -call["lambd"],
    "log_normal": lambda call: _normal(call).apply("exp.default"),
    "cauchy": _cauchy,
    "geometric": _geometric,
    "_standard_gamma": _standard_gamma,
    "_sample_dirichlet": _dirichlet,
    "rrelu rrelu_with_noise": _rrelu,
    "alpha_dropout": _alpha_dropout,
    "feature_alpha_dropout": _channel_alpha_dropout,
}
# The keys are operators without their overloads. A translation also serves the in-place form.
TRANSLATIONS = {
    f"aten.{name}{suffix}": _translation(recipe)
    for names, recipe in _RECIPES.items()
    for name in names.split()
    for suffix in ("", "_")
}
