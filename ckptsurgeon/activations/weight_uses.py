"""Recognises how an operator uses a model's weights."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ckptsurgeon.libraries.torch_interception import OperatorCall
from ckptsurgeon.tensors.lazy import Shape

# For each matrix product, the indices of its left and its right factor among the arguments.
_FACTOR_INDICES = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
_BIAS_OPERATORS = ("add", "addmm", "baddbmm", "convolution")
_IS_TRANSPOSED_INDEX = 6  # among the arguments of `convolution`


class MatrixView(NamedTuple):
    """The part of a weight that a projection applies, as a matrix with one row for each output feature."""

    start: int  # the first row; `nn.MultiheadAttention` applies slices of one weight to different inputs
    row_count: int
    column_shape: Shape  # (input features,), or (input channels, *kernel size) for a convolution
    is_transposed: bool = False  # whether the weight stores the output features in its columns

    @property
    def column_count(self) -> int:
        return math.prod(self.column_shape)


class WeightUse(NamedTuple):
    """One weight among the operands of one operator call."""

    name: str
    operand: torch.Tensor  # the view of the weight that the operator receives
    role: tuple[str, int]  # the operator's name, and the index of this weight among its weights
    activation: torch.Tensor | None  # the operand to which the weight is applied
    matrix: MatrixView | None  # set if the operator is a projection: a matrix product or a convolution

    def is_bias_of(self, matrix: MatrixView) -> bool:
        """Whether this use, which directly follows the projection by `matrix`, adds a value to each of its rows."""
        return self.role[0] in _BIAS_OPERATORS and self.operand.numel() == matrix.row_count


class WeightFinder:
    """Finds the operands that are views of `weights`, each of which is contiguous and has its own storage."""

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self._weights = weights
        self._names_by_address = {tensor.data_ptr(): name for name, tensor in weights.items() if tensor.numel()}

    def find_name(self, operand: torch.Tensor) -> str | None:
        return self._names_by_address.get(operand.untyped_storage().data_ptr())

    def find_uses(self, call: OperatorCall) -> list[WeightUse]:
        """Return the weights whose values `call` reads. A projection's matrix precedes its bias."""
        if not call.reads_values or _is_empty_product(call):
            return []
        named_operands = [(self.find_name(operand), operand) for operand in call.operands]
        weights = [(name, operand) for name, operand in named_operands if name is not None]
        first_activation = next((operand for name, operand in named_operands if name is None), None)
        uses: list[WeightUse] = []
        for index, (name, operand) in enumerate(weights):
            matrix, activation = self._find_projection(call, operand, self._weights[name].numel())
            is_projection = matrix is not None and activation is not None and self.find_name(activation) is None
            if is_projection:
                uses.insert(0, WeightUse(name, operand, (call.name, index), activation, matrix))
            else:
                uses.append(WeightUse(name, operand, (call.name, index), first_activation, None))
        return uses

    def _find_projection(
        self, call: OperatorCall, operand: torch.Tensor, weight_size: int
    ) -> tuple[MatrixView | None, torch.Tensor | None]:
        """Return `operand` as the matrix of a projection, and the projection's input. Both are None if it is none."""
        if call.name == "convolution" and operand is call.args[1] and not call.args[_IS_TRANSPOSED_INDEX]:
            is_whole = operand.is_contiguous() and operand.numel() == weight_size
            return MatrixView(0, len(operand), tuple(operand.shape[1:])) if is_whole else None, call.args[0]
        if call.name in _FACTOR_INDICES:
            left, right = (call.args[index] for index in _FACTOR_INDICES[call.name])
            if operand is left:
                return _describe_matrix(operand, weight_size), right
            if operand is right:
                return _describe_matrix(operand.mT, weight_size), left
        return None, None


def _is_empty_product(call: OperatorCall) -> bool:
    """Whether `call` applies a matrix or a bias to no values, as an expert that receives no token does."""
    is_linear = call.name in _FACTOR_INDICES or call.name in _BIAS_OPERATORS
    return is_linear and any(isinstance(argument, torch.Tensor) and not argument.numel() for argument in call.args)


def _describe_matrix(view: torch.Tensor, weight_size: int) -> MatrixView | None:
    """Locate `view`, whose rows are the output features, in its weight. Return None for an irregular view."""
    if view.ndim == 3:
        if len(view) > 1 and view.stride(0):  # each batch has another matrix
            return None
        view = view[0]
    row_count, column_count = view.shape
    start, remainder = divmod(int(view.storage_offset()), column_count)
    if view.is_contiguous() and not remainder and not weight_size % column_count:
        return MatrixView(start, row_count, (column_count,))
    if view.mT.is_contiguous() and view.numel() == weight_size:
        return MatrixView(0, row_count, (column_count,), is_transposed=True)
    return None
