"""One forward pass of the target, in which each weight gets a source value just before its first use."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from ckptsurgeon.activations.choices import Chooser
from ckptsurgeon.activations.comparisons import iter_alignments
from ckptsurgeon.activations.expressions import (
    Expression,
    build_concat,
    build_permute,
    build_reshape,
    reorder_head_rows,
)
from ckptsurgeon.activations.projections import ProjectionPool, ProjectionRows
from ckptsurgeon.activations.runner import ModelRunner, WeightValues, to_host_float32
from ckptsurgeon.activations.source_trace import RecordedUse, SourceTrace
from ckptsurgeon.activations.weight_uses import MatrixView, WeightFinder, WeightUse
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries.torch_interception import OperatorCall
from ckptsurgeon.model.forward_passes import ExampleInputs
from ckptsurgeon.names.segments import NUMBER_SEGMENT
from ckptsurgeon.tensors.lazy import Shape

_MAX_CANDIDATES = 6
_CORRUPTION_FACTOR = -30
_MAX_CORRUPTED_ROWS = 8  # one row may be dead, but many would reach from a fused query into its value
_DIGITS = re.compile("[0-9]+")


class UnmatchedWeightError(SurgeryError):
    """The source has no weight for the target's weight `name`, so the pass cannot continue.

    Attributes:
        source_names: The weights that the source applies to the same input, none of which fits.
    """

    def __init__(self, name: str, source_names: Sequence[str] = ()) -> None:
        super().__init__(name)
        self.name = name
        self.source_names = source_names


class MatchProblem(NamedTuple):
    """What all passes of one search have in common."""

    trace: SourceTrace
    target: ModelRunner
    weights: WeightValues  # the target's weights, which each pass overwrites
    inputs: ExampleInputs
    selected: Collection[str]


class AssignmentPass:
    """Runs the target with the choices `ranks`, until it ends or reaches a projection that the source does not have.

    Attributes:
        expressions: The value of each assigned weight, or None if it keeps the target's own value.
        outputs: The target's outputs, or None if the pass failed with `error`.
        deepest_projection: The weight that received the last new activation that matched.
        ambiguous_rows: For each kind of selected projection that had alternatives, its name and its rows.
        has_unconfirmed_projection: Whether such a projection was assigned after the last new activation that matched.
    """

    def __init__(self, problem: MatchProblem, ranks: Sequence[int], corrupted: Expression | None = None) -> None:
        """Run the pass. Some rows of `corrupted` get wrong values, to test whether the pass depends on them."""
        self.chooser = Chooser(ranks)
        self.expressions: dict[str, Expression | None] = {}
        self.deepest_projection: str | None = None
        self.ambiguous_rows: dict[str, tuple[str, Sequence[ProjectionRows]]] = {}
        self.has_unconfirmed_projection = False
        self._problem = problem
        self._trace = problem.trace
        self._source_weights = _corrupt_first_rows(problem.trace.weights, corrupted)
        self._finder = WeightFinder(problem.weights)
        self._pools: dict[int, ProjectionPool] = {}  # by the index of the first use of their input
        self._slices: dict[str, dict[int, Expression]] = defaultdict(dict)  # of incomplete weights, by first row
        self._used_source_names: set[str] = set()
        self._last_source_use = RecordedUse("", ("", 0), -1, 0)
        self._last_pool: ProjectionPool | None = None
        self._pending_bias: tuple[MatrixView, Expression] | None = None
        self.outputs: dict[str, torch.Tensor] | None = None
        self.error: SurgeryError | None = None
        try:
            self.outputs = problem.target.run_pass(problem.weights, problem.inputs, self._assign_and_run)
        except SurgeryError as error:  # a wrong choice can also break the forward pass, as a wrong index table does
            self.error = error

    def _assign_and_run(self, call: OperatorCall) -> Any:
        for use in self._finder.find_uses(call):
            pending_bias = self._pending_bias
            self._pending_bias = None
            if use.matrix is not None and use.activation is not None:
                self._assign_projection(use, use.matrix, use.activation)
            elif use.name in self.expressions:
                continue
            elif pending_bias and use.is_bias_of(pending_bias[0]):
                self._store_rows(use.name, int(use.operand.storage_offset()), pending_bias[1])
            else:
                self._assign_whole_tensor(use)
        return call.run()

    def _assign_projection(self, use: WeightUse, view: MatrixView, activation: torch.Tensor) -> None:
        name = use.name
        projections = self._trace.find_projections(activation)
        if not projections:
            self._assign_opaque_projection(use)
            return
        pool_key = projections[0].use.order
        if pool_key not in self._pools:
            self._pools[pool_key] = ProjectionPool(self._trace, projections, self.chooser)
            self.chooser.depth += 1
            self.deepest_projection = name
            self.has_unconfirmed_projection = False
        self._last_pool = self._pools[pool_key]
        if name in self.expressions or view.start in self._slices[name]:
            return
        question = strip_layer_numbers(name)
        rows = self._last_pool.take_rows(view, question, is_optional=self._may_keep_own_value(name))
        if rows is None:
            self._keep_unselected_weight(name, [projection.use.name for projection in projections])
            return
        if self._last_pool.ambiguous_rows and name in self._problem.selected:
            self.ambiguous_rows.setdefault(_DIGITS.sub("", name), (name, self._last_pool.ambiguous_rows))
            self.has_unconfirmed_projection = True
        self._last_source_use = rows.use
        self._store_rows(name, view.start, build_permute(rows.matrix, (1, 0)) if view.is_transposed else rows.matrix)
        if rows.bias:
            self._pending_bias = (view, rows.bias)

    def _assign_opaque_projection(self, use: WeightUse) -> None:
        """Assign a matrix that the source uses outside any projection, as a fused LSTM operator does, if it has one."""
        shape = self._problem.weights[use.name].shape
        same_size_uses = self._trace.uses_by_size.get(shape.numel(), [])
        opaque_uses = [
            other
            for other in same_size_uses
            if other.name not in self._trace.projection_names and self._trace.weights[other.name].shape == shape
        ]
        if opaque_uses and use.name in self.expressions:
            return
        options = self._rank_source_uses(use, opaque_uses)[:_MAX_CANDIDATES]
        if not options:
            self._keep_unselected_weight(use.name, ())
            return
        self._last_source_use = self.chooser.choose_option((strip_layer_numbers(use.name), "opaque"), options)
        self._store_tensor(use.name, self._trace.build_reference(self._last_source_use.name))

    def _keep_unselected_weight(self, name: str, source_names: Sequence[str]) -> None:
        """Continue with the target's own value, as for an adapter that the source lacks, or else end the pass."""
        if name in self.expressions and self.expressions[name] is None:
            return
        if name in self.expressions or not self._may_keep_own_value(name):
            raise UnmatchedWeightError(name, source_names)
        self._store_tensor(name, None)

    def _may_keep_own_value(self, name: str) -> bool:
        return name not in self._problem.selected and not self._problem.target.tensors[name].is_meta

    def _assign_whole_tensor(self, use: WeightUse) -> None:
        """Assign a weight that is not a projection's, such as that of a norm or an embedding."""
        question = strip_layer_numbers(use.name)
        options = self._list_source_uses(use)
        if not options:
            raise UnmatchedWeightError(use.name)
        source_use = self.chooser.choose_option((question, "tensor"), options)
        if source_use is None:
            self._store_tensor(use.name, None)
            return
        self._last_source_use = source_use
        shape = tuple(self._problem.weights[use.name].shape)
        layouts = _list_layouts(self._trace.build_reference(source_use.name), shape)
        rotary_indices = self._last_pool and self._last_pool.rotary_indices
        if rotary_indices and len(shape) == 1 and not shape[0] % len(rotary_indices):
            # The norm of a query or a key is reordered with it. One that is wider than a head may be another norm.
            reordered = reorder_head_rows(layouts[0], rotary_indices)
            layouts = [reordered] if shape[0] == len(rotary_indices) else [reordered, *layouts]
        self._store_tensor(use.name, self.chooser.choose_option((question, "layout"), layouts))

    def _list_source_uses(self, use: WeightUse) -> Sequence[RecordedUse | None]:
        """Return the source's uses that may correspond to `use`, the most likely first. None is its own value."""
        weight = self._problem.weights[use.name]
        same_input_uses = [] if use.activation is None else self._trace.find_uses(use.activation)
        exact_uses = [other for other in same_input_uses if other.role == use.role and self._fits(other, weight)]
        if exact_uses:
            return self._rank_source_uses(use, exact_uses)[:_MAX_CANDIDATES] or exact_uses[:1]

        nearby_uses = self._list_nearby_uses(use)
        target = self._problem.target
        if target.tensors[use.name].is_meta:
            return nearby_uses
        if target.is_constant(use.name):
            return [None, *nearby_uses]
        return nearby_uses if use.name in self._problem.selected else [*nearby_uses, None]

    def _list_nearby_uses(self, use: WeightUse) -> list[RecordedUse]:
        """Return candidates by their order alone, for different operators, such as a fused norm and its steps."""
        weight = self._problem.weights[use.name]
        ranked_uses = self._rank_source_uses(use, self._trace.uses_by_size.get(weight.numel(), []))
        nearby_uses = list(islice((other for other in ranked_uses if self._fits(other, weight)), _MAX_CANDIDATES))
        if not nearby_uses or nearby_uses[0].role != use.role:
            return nearby_uses
        # The source has this operator too, so its input is probably wrong. Later weights would not repair that.
        return [other for other in nearby_uses if other.projection_count == nearby_uses[0].projection_count]

    def _fits(self, source_use: RecordedUse, weight: torch.Tensor) -> bool:
        source = self._trace.weights[source_use.name]
        if source.dtype is not weight.dtype or source.numel() != weight.numel():
            return False
        return bool(_list_layouts(self._trace.build_reference(source_use.name), tuple(weight.shape)))

    def _rank_source_uses(self, use: WeightUse, source_uses: Sequence[RecordedUse]) -> list[RecordedUse]:
        """Return a use of each unused weight in `source_uses`: the nearest first, and among those the most similar."""
        attribute = use.name.rpartition(".")[2]
        last_use = self._last_source_use

        def get_distance(other: RecordedUse) -> tuple[int, int, bool, bool, int]:
            depth_difference = other.projection_count - last_use.projection_count
            return (
                max(depth_difference, 0),  # a weight that the source has already used is due before any later one
                abs(depth_difference),
                other.role != use.role,
                other.name.rpartition(".")[2] != attribute,
                other.order,
            )

        nearest_uses: dict[str, RecordedUse] = {}
        for other in sorted(
            (other for other in source_uses if other.name not in self._used_source_names), key=get_distance
        ):
            nearest_uses.setdefault(other.name, other)
        return list(nearest_uses.values())

    def _store_rows(self, name: str, start: int, rows: Expression) -> None:
        """Write `rows` into the weight `name` from row `start` on. Once all rows are written, it is assigned."""
        weight = self._problem.weights[name]
        weight.view(-1, *rows.shape[1:]).narrow(0, start, rows.shape[0]).copy_(self._compute_tensor(rows))
        slices = self._slices[name]
        slices[start] = rows
        if sum(math.prod(part.shape) for part in slices.values()) == weight.numel():
            parts = [slices[row] for row in sorted(slices)]
            self.expressions[name] = build_reshape(build_concat(parts, 0), weight.shape)

    def _store_tensor(self, name: str, expression: Expression | None) -> None:
        own_tensor = self._problem.target.tensors[name]
        self._problem.weights[name].copy_(
            self._compute_tensor(expression) if expression else to_host_float32(own_tensor)
        )
        self.expressions[name] = expression

    def _compute_tensor(self, expression: Expression) -> torch.Tensor:
        self._used_source_names.update(expression.iter_source_names())
        return expression.compute_tensor(self._source_weights)


def strip_layer_numbers(name: str) -> str:
    """Return `name` with "#" for each numeric segment, which is the same for that tensor in every layer."""
    return NUMBER_SEGMENT.sub("#", name)


def _list_layouts(source: Expression, shape: Shape) -> list[Expression]:
    """Return the ways to give `source` the `shape` by permuting, and by merging or splitting dimensions."""
    source_sizes = tuple(size for size in source.shape if size != 1)
    target_sizes = tuple(size for size in shape if size != 1)
    layouts = []
    if len(source_sizes) >= len(target_sizes):
        for dims in iter_alignments(source_sizes, target_sizes):
            layouts.append(build_permute(build_reshape(source, source_sizes), dims))
    else:
        for dims in iter_alignments(target_sizes, source_sizes):
            permuted_target = build_reshape(source, [target_sizes[dim] for dim in dims])
            layouts.append(build_permute(permuted_target, [dims.index(dim) for dim in range(len(dims))]))
    return [build_reshape(layout, shape) for layout in layouts]


def _corrupt_first_rows(weights: WeightValues, rows: Expression | None) -> WeightValues:
    """Return `weights`, with wrong values for the first few of `rows`, which are all from one tensor."""
    if rows is None:
        return weights
    name = next(rows.iter_source_names())
    element_indices = torch.arange(weights[name].numel()).view(weights[name].shape)
    row_count = min(_MAX_CORRUPTED_ROWS, math.ceil(rows.shape[0] / 3))
    corrupted = weights[name].clone()
    corrupted.view(-1)[rows.compute_tensor({name: element_indices})[:row_count]] *= _CORRUPTION_FACTOR
    return {**weights, name: corrupted}
