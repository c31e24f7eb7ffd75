"""Drives the export: traces a module in both modes, and merges the traces into one Program."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from gradmesh.errors import ExportError
from gradmesh.torch_export.comparison.parity_check import check_against_module
from gradmesh.torch_export.conditions import InputSizes, find_input_sizes
from gradmesh.torch_export.conversion.backward_checks import check_backward_passes
from gradmesh.torch_export.conversion.branch_merge import EntangledError, Path, merge_paths
from gradmesh.torch_export.conversion.contents import checked
from gradmesh.torch_export.conversion.convert import convert
from gradmesh.torch_export.conversion.gates import with_gates
from gradmesh.torch_export.conversion.graph import Graph, Rows, Value
from gradmesh.torch_export.conversion.labels import mark_ignored_labels
from gradmesh.torch_export.conversion.losses import with_explicit_reductions, without_final_means
from gradmesh.torch_export.conversion.program import write_program
from gradmesh.torch_export.conversion.rows import track_rows
from gradmesh.torch_export.hugging_face import attachments, without_caches
from gradmesh.torch_export.module_setup import (
    empty_placeholder,
    held_in_evaluation,
    replace_tensors,
    set_mode,
)
from gradmesh.torch_export.python_state import left_unchanged
from gradmesh.torch_export.sizes import ONE, ROWS, Shape, name_sizes
from gradmesh.torch_export.tracing.branch_points import Branch, BranchRecorder
from gradmesh.torch_export.tracing.packed_lengths import drop_needless_checks
from gradmesh.torch_export.tracing.paths import PathFinder, Paths, entangled
from gradmesh.torch_export.tracing.trace import Trace, trace, traceable
from gradmesh.torch_export.variables import Variables
from gradmesh.v1.operators_pb2 import Trait
from gradmesh.v1.program_pb2 import Program


def assemble(
    module: nn.Module, example: Mapping[str, torch.Tensor], variables: Variables
) -> tuple[Program, dict[str, str], InputSizes]:
    """Returns the checked Program, the attachments' texts by name, and the sizes that it takes."""
    inputs = traceable(example)
    files: dict[str, str] = {}

    def trace_in_mode(training: bool, branches: BranchRecorder) -> Trace:
        with left_unchanged(module):
            held = held_in_evaluation(module)
            # The placeholders go in first, since a module's `train` may write to its weights.
            replace_tensors(module, empty_placeholder)
            set_mode(module, training, held)
            with without_caches(module):
                traced = trace(module, inputs, branches)
            # Attachments are read after the trace, since a model's first call may fill in its
            # config, such as a classifier's `problem_type`.
            files.update(attachments(module))
        return traced

    finders = [PathFinder(partial(trace_in_mode, training)) for training in (True, False)]
    for one_at_a_time in (False, True):
        paths = [finder.find(one_at_a_time) for finder in finders]
        traces = [each for mode in paths for each in mode.traces]
        try:
            program, input_sizes = _Assembly(traces, inputs, variables).write(*paths)
            break
        except EntangledError as error:
            if one_at_a_time:
                raise entangled(error.branch) from None
    changed = list(dict.fromkeys(path for each in traces for path in each.changed))
    input_sizes = check_against_module(
        program, module, variables.all, example, input_sizes, changed
    )
    drop_needless_checks(program)
    return program, files, input_sizes


@dataclass(frozen=True)
class _Mode:
    """What the module computes in training or in evaluation."""

    outputs: dict[str, Value]
    written: dict[Value, Value]
    checks: list[Value]


class _Assembly:
    """Converts all traces into one graph."""

    def __init__(
        self,
        traces: Sequence[Trace],
        inputs: Mapping[str, torch.Tensor],
        variables: Variables,
    ) -> None:
        self._variables = variables
        self._graph = Graph()
        names = name_sizes([each.inputs for each in traces])
        self._names = dict(zip(map(id, traces), names, strict=True))
        self._features = [
            _feature(name, tensor.dtype, names[0].shape(tensor))
            for name, tensor in zip(inputs, traces[0].inputs, strict=True)
        ]
        shapes = {name: x.shape for name, x in inputs.items()}
        self._input_sizes = find_input_sizes(self._features, shapes, traces)

    def write(self, in_training: Paths, in_evaluation: Paths) -> tuple[Program, InputSizes]:
        graph = self._graph
        training = self._add_mode(in_training, True)
        of_training = without_final_means(graph, training.outputs)
        evaluation = self._add_mode(in_evaluation, False)
        outputs = _by_mode(graph, of_training, without_final_means(graph, evaluation.outputs))
        checks = _checks_by_mode(graph, training.checks, evaluation.checks)
        # Evaluation never updates buffers, so its writes are dropped. Writes to parameters are
        # kept, so that they are refused in either mode.
        written = training.written | {
            old: new for old, new in evaluation.written.items() if old.has_gradient
        }
        updates = _updates(graph, written, self._variables, [*outputs.values(), *checks])
        results = [*outputs.values(), *updates.values(), *checks]
        returned = graph.needed_for([*training.outputs.values(), *evaluation.outputs.values()])
        mark_ignored_labels(node for node in returned if not node.refusal)
        # The graph does not know the nodes that the next steps add, so it is not used again.
        nodes = with_explicit_reductions(graph.needed_for(results))
        track_rows(nodes, outputs.values())
        check_backward_passes(nodes)
        nodes = with_gates(nodes, results)
        program = write_program(
            self._variables.all, self._features, nodes, outputs, updates, checks
        )
        lines = in_training.lines_behind_forks | in_evaluation.lines_behind_forks
        return program, replace(self._input_sizes, lines_behind_forks=lines)

    def _add_mode(self, paths: Paths, training: bool) -> _Mode:
        base, *others = converted = [self._add_path(each, paths, training) for each in paths.traces]
        _check_statistics_are_used(self._graph, converted)
        # A trace that has not reached a write, a fork or a check gets a result that has no effect.
        for key, value in {key: x for path in converted for key, x in path.results.items()}.items():
            for path in converted:
                if key not in path.results:
                    path.results[key] = self._unreached(key, value, base, paths)
        count = len(paths.variants)
        results = merge_paths(self._graph, base, others[:count], others[count:]).items()
        return _Mode(
            {key: x for key, x in results if isinstance(key, str)},
            {key: x for key, x in results if isinstance(key, Value)},
            [x for key, x in results if isinstance(key, Branch) and key.place in paths.checks],
        )

    def _add_path(self, traced: Trace, paths: Paths, training: bool) -> Path:
        graph = self._graph
        graph.begin_trace(training)
        sources = self._variables.sources(traced, self._features)
        forks = [branch for branch in traced.sides if branch.place not in paths.checks]
        converted = convert(graph, traced, self._names[id(traced)], sources, forks)
        results: dict[Hashable, Value] = {}
        results.update(converted.outputs.items())
        results.update(converted.written.items())
        for branch, condition in converted.conditions.items():
            graph.scope = branch.scope
            message = paths.checks.get(branch.place)
            side = traced.sides[branch]
            results[branch] = checked(graph, condition, side, message) if message else condition
        return Path(results, traced.sides, dict(graph.passed))

    def _unreached(self, key: Hashable, like: Value, base: Path, paths: Paths) -> Value:
        if isinstance(key, Value):
            return key
        if isinstance(key, Branch):
            return self._graph.full(like.type, key.place in paths.checks or base.sides[key])
        raise ExportError(
            f"whether the module returns {key!r} depends on the contents of a tensor; return the "
            "same outputs on both sides of the branch"
        )


def _check_statistics_are_used(graph: Graph, paths: Sequence[Path]) -> None:
    """Refuses a batch norm that PyTorch would update where a rank would skip it as unneeded."""
    used, unused = set[str](), set[str]()
    for path in paths:
        needed = set(graph.needed_for(path.results.values()))
        for node in path.passed:
            if Trait.BATCH_STATISTICS in node.definition.traits and not node.arguments["frozen"]:
                (used if node in needed else unused).add(node.scope)
    if len(paths) > 1 and (both := used & unused):
        raise ExportError(
            f"the batch norm {min(both)!r} runs on both sides of a branch, but only one uses its "
            "result; call it on that side"
        )


def _feature(name: str, dtype: torch.dtype, shape: Shape) -> Value:
    if any(size.has(ROWS) for size in shape[1:]):
        raise ExportError(
            f"the module needs another dimension of {name!r} to depend on the batch size; only "
            "the first dimension may"
        )
    # A job's features are float32, float64 or int64.
    dtype = dtype if dtype.is_floating_point else torch.int64
    return Value(dtype, shape, feature=name, rows=Rows(0, ONE))


def _by_mode(
    graph: Graph, training: Mapping[str, Value], evaluation: Mapping[str, Value]
) -> dict[str, Value]:
    """Merges the outputs of the two modes. A `by_mode` node selects where they differ."""
    graph.scope = ""
    outputs = {}
    for name, value in {**evaluation, **training}.items():
        # If a loss has a mask in only one mode, the other mode gets a mask of ones.
        is_mask = name.endswith("_mask") and name[:-5] in training.keys() & evaluation.keys()
        absent = graph.full(value.type, 1) if is_mask else value
        first, second = training.get(name, absent), evaluation.get(name, absent)
        if first.type != second.type:
            raise ExportError(
                f"the output {name!r} is {first.dtype} {list(first.shape)} in training, but "
                f"{second.dtype} {list(second.shape)} in evaluation; give the two different names"
            )
        if first is not second:
            first = graph.add("gradmesh.by_mode", value.type, training=first, evaluation=second)
        outputs[name] = first
    return outputs


def _checks_by_mode(graph: Graph, training: list[Value], evaluation: list[Value]) -> list[Value]:
    checks = []
    for check in dict.fromkeys(training + evaluation):
        modes = {"training": training, "evaluation": evaluation}
        sides = {
            m: check if check in own else graph.full(check.type, True) for m, own in modes.items()
        }
        is_shared = all(each is check for each in sides.values())
        checks.append(check if is_shared else graph.add("gradmesh.by_mode", check.type, **sides))
    return checks


def _updates(
    graph: Graph, written: Mapping[Value, Value], variables: Variables, results: Sequence[Value]
) -> dict[Value, Value]:
    """Returns the new value of each buffer that is written. Writes to other tensors are refused."""
    read = {*results, *(x for node in graph.needed_for(results) for x in node.inputs)}
    updates = {}
    for variable in variables.all:
        if (result := written.get(variable.value)) is None:
            continue
        if variable.is_constant and variable.value not in read:
            # The module assigns this tensor in each call before it reads it, as a cache.
            continue
        is_refused = result.node is not None and result.node.refusal
        if not is_refused and (variable.is_constant or variable.value.has_gradient):
            graph.scope = result.node.scope if result.node else ""
            what = f"a write to {variable.names[0]!r}, which is not a persistent buffer"
            result = graph.refuse(what, result.type, result)
        if result.node is None:
            result = graph.add("aten.clone.default", result.type, self=result)
        updates[variable.value] = graph.detach(result)
    return updates
