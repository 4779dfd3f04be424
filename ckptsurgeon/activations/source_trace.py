"""One forward pass of the source, recorded for the search: where it uses each weight, and on which activation."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ckptsurgeon.activations.comparisons import FingerprintTable, compute_fingerprint
from ckptsurgeon.activations.expressions import Expression, build_permute, build_reference, build_reshape, build_split
from ckptsurgeon.activations.runner import ModelRunner, WeightValues
from ckptsurgeon.activations.weight_uses import MatrixView, WeightFinder, WeightUse
from ckptsurgeon.libraries.torch_interception import OperatorCall, list_strided_tensors
from ckptsurgeon.model.forward_passes import ExampleInputs
from ckptsurgeon.tensors.lazy import Shape


class RecordedUse(NamedTuple):
    """A `WeightUse` of the source, without its tensors."""

    name: str
    role: tuple[str, int]
    order: int  # among all recorded uses
    projection_count: int  # the projections up to and including this use, as a measure of depth


@dataclass
class RecordedProjection:
    use: RecordedUse
    matrix: MatrixView
    # The shapes of the activations up to the next projection. They reveal the count and the size of the heads.
    later_shapes: Counter[Shape]
    bias_name: str | None = None


class SourceTrace:
    """The uses of the source's `weights` in a pass over `inputs`, searchable by the activation that each received."""

    def __init__(self, source: ModelRunner, weights: WeightValues, inputs: ExampleInputs) -> None:
        self.weights = weights
        self.uses: list[RecordedUse] = []
        self.projections: list[RecordedProjection] = []
        self._finder = WeightFinder(weights)
        self._use_fingerprints: list[torch.Tensor] = []
        self.outputs = source.run_pass(weights, inputs, self._record_call)

        self._use_table = FingerprintTable(self._use_fingerprints)
        self._projections_by_use = {projection.use.order: projection for projection in self.projections}
        self.projection_names = {projection.use.name for projection in self.projections}
        self.uses_by_size: dict[int, list[RecordedUse]] = defaultdict(list)
        for use in self.uses:
            self.uses_by_size[weights[use.name].numel()].append(use)
        self._row_boundaries: dict[str, set[int]] = defaultdict(set)
        for projection in self.projections:
            matrix = projection.matrix
            self._row_boundaries[projection.use.name] |= {matrix.start, matrix.start + matrix.row_count}

    def _record_call(self, call: OperatorCall) -> Any:
        for use in self._finder.find_uses(call):
            self._record_use(use)
        result = call.run()
        if self.projections:
            activations = [tensor for tensor in list_strided_tensors(result) if not self._finder.find_name(tensor)]
            self.projections[-1].later_shapes.update(tuple(tensor.shape) for tensor in activations)
        return result

    def _record_use(self, use: WeightUse) -> None:
        projection_count = len(self.projections) + (use.matrix is not None)
        recorded = RecordedUse(use.name, use.role, len(self.uses), projection_count)
        previous = self.projections[-1] if self.projections else None
        if use.matrix is not None:
            # Slices of one weight, such as stacked experts, may all be applied before any result is processed.
            later_shapes = previous.later_shapes if previous and previous.use.name == use.name else Counter[Shape]()
            self.projections.append(RecordedProjection(recorded, use.matrix, later_shapes))
        elif previous and previous.use is self.uses[-1] and use.is_bias_of(previous.matrix):
            previous.bias_name = use.name
        self.uses.append(recorded)
        # A NaN equals no fingerprint.
        activation = torch.tensor(torch.nan) if use.activation is None else use.activation
        self._use_fingerprints.append(compute_fingerprint(activation))

    def find_uses(self, activation: torch.Tensor) -> list[RecordedUse]:
        """Return the uses whose weight the source applied to `activation`, in any layout."""
        return [self.uses[index] for index in self._use_table.find_indices(compute_fingerprint(activation))]

    def find_projections(self, activation: torch.Tensor) -> list[RecordedProjection]:
        projections = (self._projections_by_use.get(use.order) for use in self.find_uses(activation))
        return [projection for projection in projections if projection is not None]

    def build_reference(self, name: str) -> Expression:
        return build_reference(name, self.weights[name].shape)

    def build_matrix_and_bias(self, projection: RecordedProjection) -> tuple[Expression, Expression | None]:
        """Return the rows of the weight and of the bias that `projection` applies, as a matrix and a vector."""
        view = projection.matrix
        weight = self.build_reference(projection.use.name)
        total_row_count = self.weights[projection.use.name].numel() // view.column_count
        if view.is_transposed:
            matrix = build_permute(build_reshape(weight, (view.column_count, total_row_count)), (1, 0))
        else:
            matrix = build_reshape(weight, (total_row_count, view.column_count))
        matrix = self._slice_rows(matrix, projection)
        if projection.bias_name is None:
            return matrix, None
        bias_size = self.weights[projection.bias_name].numel()
        bias = build_reshape(self.build_reference(projection.bias_name), (bias_size,))
        if bias_size == view.row_count:
            return matrix, bias
        return matrix, self._slice_rows(bias, projection) if bias_size == total_row_count else None

    def _slice_rows(self, rows: Expression, projection: RecordedProjection) -> Expression:
        """Return the slice of `rows` that `projection` applies. All slices of one weight are parts of one split."""
        start = projection.matrix.start
        stop = start + projection.matrix.row_count
        row_count = rows.shape[0]
        outer_boundaries = (
            row for row in self._row_boundaries[projection.use.name] if row <= start or stop <= row <= row_count
        )
        boundaries = sorted({0, row_count, *outer_boundaries})
        sizes = [last - first for first, last in itertools.pairwise(boundaries)]
        return build_split(rows, sizes, 0)[boundaries.index(start)]
