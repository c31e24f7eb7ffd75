"""Merges the converted traces of one mode into a graph that holds both sides of each fork.

Each variant is compared with the base, from the results backwards. Where a node of the base would
get another value, a `gradmesh.choose` goes in front of it. That treats the forks as independent,
which lets a model with layer drop have a graph of linear size. The merged graph is therefore
compared with every trace, and also with some that flip several forks at once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gradmesh.errors import ExportError
from gradmesh.torch_export.conversion.graph import Graph, Node, Value, outline
from gradmesh.torch_export.tracing.branch_points import Branch

# An Edge is a node with the position of one of its inputs, or else the key of a result.
type _Edge = tuple[Node, int] | Hashable


@dataclass(frozen=True)
class Path:
    """One converted trace."""

    # The keys are the names of outputs, the buffers that are written, and the branches. A fork has
    # its condition here, and a check has its node's result.
    results: dict[Hashable, Value]
    sides: dict[Branch, bool]
    # Counts the branches that the trace had passed when it first computed a node.
    passed: dict[Node, int]

    def branches_before(self, node: Node | None) -> list[Branch]:
        return list(self.sides)[: self.passed.get(node, 0) if node else 0]


class EntangledError(Exception):
    """The effect of `branch` depends on other branches, as far as these traces show."""

    def __init__(self, branch: Branch) -> None:
        super().__init__()
        self.branch = branch


def merge_paths(
    graph: Graph, base: Path, variants: Sequence[Path], combinations: Sequence[Path]
) -> dict[Hashable, Value]:
    """Returns the merged results. All paths must have the same keys in theirs."""
    if not variants:
        return base.results
    merger = _Merger(graph, base, [_Comparison(graph, base, each) for each in variants])
    results = merger.run()
    for path in (*variants, *combinations):
        if not merger.reproduces(results, path):
            raise EntangledError(_flipped(base, path)[0])
    return results


def _flipped(base: Path, other: Path) -> list[Branch]:
    return [branch for branch, side in base.sides.items() if other.sides.get(branch, side) != side]


def _position(value: Value) -> int:
    return value.node.results.index(value) if value.node else 0


def _is_same_call(first: Value, second: Value) -> bool:
    """Returns whether two values differ at most in the tensors that their nodes are given."""
    if first.node is None or second.node is None or _position(first) != _position(second):
        return False
    return outline(first.node) == outline(second.node)


class _Comparison:
    """Pairs the nodes of a variant with those of the base, and lists the edges that differ."""

    def __init__(self, graph: Graph, base: Path, other: Path) -> None:
        self.other = other
        # Maps a node of the variant to the node of the base that it stands for.
        self.counterparts = {node: node for node in graph.needed_for(base.results.values())}
        self.differences: list[tuple[_Edge, Value, Value]] = []
        self._base = base
        self._paired = set(graph.needed_for(other.results.values()))
        pending: list[tuple[_Edge, Value, Value]] = [
            (key, value, other.results[key]) for key, value in base.results.items()
        ]
        while pending:
            edge, own, theirs = pending.pop()
            if self.in_base(theirs) is own:
                continue
            if own.node and theirs.node and self._may_pair(own, theirs):
                self.counterparts[theirs.node] = own.node
                self._paired.add(own.node)
                pairs = enumerate(zip(own.node.inputs, theirs.node.inputs, strict=True))
                pending += [((own.node, n), first, second) for n, (first, second) in pairs]
            else:
                self.differences.append((edge, own, theirs))

    def in_base(self, value: Value) -> Value | None:
        """Returns the base's form of a value of the variant, or None if only the variant has it."""
        if value.node is None:
            return value
        node = self.counterparts.get(value.node)
        return node.results[_position(value)] if node else None

    def cause_of(self, edge: _Edge, own: Value, theirs: Value) -> Branch:
        """Returns the flipped fork that most likely made this difference."""
        base = self._base
        before = [] if own.node in self._paired else base.branches_before(own.node)
        before += [] if self.in_base(theirs) else self.other.branches_before(theirs.node)
        flipped = _flipped(base, self.other)
        if set(before).isdisjoint(flipped):
            order = list(base.sides)
            before = order[: order.index(edge)] if edge in base.sides else order
            before = base.branches_before(edge[0]) if isinstance(edge, tuple) else before
        return next((each for each in reversed(flipped) if each in before), flipped[0])

    def _may_pair(self, own: Value, theirs: Value) -> bool:
        if own.node in self._paired or theirs.node in self.counterparts:
            return False
        # Without this test, a layer would be paired with the layer before it.
        segments = {
            self._last_common(path.branches_before(value.node))
            for path, value in ((self._base, own), (self.other, theirs))
        }
        return len(segments) == 1 and _is_same_call(own, theirs)

    def _last_common(self, branches: Sequence[Branch]) -> Branch | None:
        sides = self._base.sides, self.other.sides
        return next((b for b in reversed(branches) if all(b in each for each in sides)), None)


@dataclass(frozen=True, eq=False)
class _Alternative:
    """The value that takes another's place if `branch` is flipped."""

    branch: Branch
    value: Value
    comparison: _Comparison


class _Merger:
    def __init__(self, graph: Graph, base: Path, comparisons: Iterable[_Comparison]) -> None:
        self._graph = graph
        self._base = base
        self._order = {branch: n for n, branch in enumerate(base.sides)}
        self._at_edge: defaultdict[_Edge, dict[Branch, _Alternative]] = defaultdict(dict)
        # A node that only a variant has was not compared with the other variants. Such a node gets
        # the alternatives that the base's own nodes got for the same input.
        self._of_value: defaultdict[Value, dict[Branch, _Alternative]] = defaultdict(dict)
        for comparison in comparisons:
            for edge, own, theirs in comparison.differences:
                branch = comparison.cause_of(edge, own, theirs)
                if own.type != theirs.type:
                    raise ExportError(
                        f"the shape or the type of the module's result depends on the contents of "
                        f"a tensor at {branch.place.line}; give it the same on both sides"
                    )
                alternative = _Alternative(branch, theirs, comparison)
                self._at_edge[edge][branch] = alternative
                self._of_value[own].setdefault(branch, alternative)
        self._merged: dict[tuple[Node, Branch | None], list[Value]] = {}
        self._forks: dict[Node | None, Branch] = {}

    def run(self) -> dict[Hashable, Value]:
        try:
            # Going in order keeps the recursion as shallow as one side of a fork.
            for node in self._graph.needed_for(self._base.results.values()):
                self._from_base(node.results[0])
            return {key: self._result(key) for key in self._base.results}
        except RecursionError:
            raise EntangledError(next(iter(self._order))) from None

    def reproduces(self, results: Mapping[Hashable, Value], path: Path) -> bool:
        """Returns whether the merged graph is `path` when it takes the sides of that."""
        sides = self._base.sides | path.sides
        pending = [(results[key], value) for key, value in path.results.items()]
        seen = set()
        while pending:
            merged, own = pair = pending.pop()
            if merged is own or pair in seen:
                continue
            seen.add(pair)
            if merged.node and (branch := self._forks.get(merged.node)):
                pending.append((merged.node.inputs[1 if sides[branch] else 2], own))
            elif merged.node and own.node and _is_same_call(merged, own):
                pending += zip(merged.node.inputs, own.node.inputs, strict=True)
            else:
                return False
        return True

    def _result(self, key: Hashable) -> Value:
        return self._chosen(self._base.results[key], self._at_edge[key].values())

    def _from_base(self, value: Value) -> Value:
        if (node := value.node) is None:
            return value
        if (node, None) not in self._merged:
            inputs = [
                self._chosen(each, self._at_edge[node, n].values())
                for n, each in enumerate(node.inputs)
            ]
            self._merged[node, None] = self._graph.with_inputs(node, inputs)
        return self._merged[node, None][_position(value)]

    def _from_variant(self, value: Value, source: _Alternative) -> Value:
        if own := source.comparison.in_base(value):
            place = self._order[source.branch]
            earlier = [x for x in self._of_value[own].values() if self._order[x.branch] < place]
            return self._chosen(own, earlier)
        assert value.node is not None
        key = value.node, source.branch
        if key not in self._merged:
            inputs = [self._from_variant(each, source) for each in value.node.inputs]
            self._merged[key] = self._graph.with_inputs(value.node, inputs)
        return self._merged[key][_position(value)]

    def _chosen(self, value: Value, alternatives: Iterable[_Alternative]) -> Value:
        """Returns the base's `value`, unless a fork replaces it. The latest fork wins."""
        result = self._from_base(value)
        for each in sorted(alternatives, key=lambda each: self._order[each.branch]):
            sides = [result, self._from_variant(each.value, each)]
            condition = self._result(each.branch)
            self._graph.scope = each.branch.scope
            result = self._graph.choose(
                condition, *sides[:: 1 if self._base.sides[each.branch] else -1]
            )
            self._forks[result.node] = each.branch
        return result
