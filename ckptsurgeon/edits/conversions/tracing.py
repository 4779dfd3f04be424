"""Tracing torch code on lazy tensors. The code may only rearrange elements: stack, split, reshape and transpose.

Each such operation is invertible, so new values for the results can be mapped back to the inputs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ckptsurgeon.devices.torch_bridge import to_torch_dtype
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.tensors.geometry import invert_permutation, with_size
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.permutation import permute_lazy_tensor
from ckptsurgeon.tensors.slicing import concatenate_lazy_tensors, narrow_lazy_tensor

_Rearrangement = Callable[..., Sequence[LazyTensor]]


class UntraceableError(Exception):
    """The traced code does more than rearrange elements. The argument names the operation."""


class _TracedStep(NamedTuple):
    inputs: Sequence[LazyTensor]
    outputs: Sequence[LazyTensor]
    forward: _Rearrangement
    inverse: _Rearrangement


class Trace:
    """The lazy `results` of `function` on `inputs`, by name, with the steps that produced them. No data is read."""

    def __init__(self, function: Callable[[dict[str, Any]], Mapping[str, Any]], inputs: Mapping[str, LazyTensor]):
        self._steps: list[_TracedStep] = []
        self._inputs = {name: data.slice_flat(0, data.shape) for name, data in inputs.items()}  # distinct, even if tied
        outputs = function({name: _SymbolicTensor(self, data) for name, data in self._inputs.items()})
        self.results: dict[str, LazyTensor] = {name: symbol.lazy for name, symbol in outputs.items()}

    def compute_inputs(self, results: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Return the inputs for which the function would return `results`, with its other results unchanged."""
        new_values = {self.results[name]: data for name, data in results.items()}
        for step in reversed(self._steps):
            if any(output in new_values for output in step.outputs):
                current_outputs = step.forward(*(new_values.get(data, data) for data in step.inputs))
                outputs = (
                    new_values.get(output, data) for output, data in zip(step.outputs, current_outputs, strict=True)
                )
                new_values.update(zip(step.inputs, step.inverse(*outputs), strict=True))
        return {name: new_values.get(data, data) for name, data in self._inputs.items()}

    def record_step(
        self, inputs: Sequence[_SymbolicTensor], forward: _Rearrangement, inverse: _Rearrangement
    ) -> list[_SymbolicTensor]:
        lazy_inputs = [symbol.lazy for symbol in inputs]
        step = _TracedStep(lazy_inputs, forward(*lazy_inputs), forward, inverse)
        self._steps.append(step)
        return [_SymbolicTensor(self, data) for data in step.outputs]


class _SymbolicTensor(torch.Tensor):
    """A storage-less torch tensor that represents a lazy tensor, and records the operations on it."""

    recorder: Trace
    lazy: LazyTensor

    def __new__(cls, recorder: Trace, lazy: LazyTensor) -> _SymbolicTensor:
        symbol: _SymbolicTensor = torch_private.create_storageless_tensor(cls, lazy.shape, to_torch_dtype(lazy.dtype))
        symbol.recorder = recorder
        symbol.lazy = lazy
        return symbol

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = func.overloadpacket.__name__.lstrip("_")
        if name not in _OPERATIONS:
            raise UntraceableError(name)
        return _OPERATIONS[name](*args)


def _trace_reshape(tensor: _SymbolicTensor, sizes: Sequence[int]) -> _SymbolicTensor:
    old_shape = tensor.lazy.shape
    new_shape = tuple(tensor.lazy.size // -math.prod(sizes) if size == -1 else size for size in sizes)
    if math.prod(new_shape) != math.prod(old_shape):
        raise ValueError(f"the shape {old_shape} cannot be reshaped to {tuple(sizes)}")
    return tensor.recorder.record_step(
        [tensor], lambda x: [x.slice_flat(0, new_shape)], lambda x: [x.slice_flat(0, old_shape)]
    )[0]


def _trace_permute(tensor: _SymbolicTensor, dims: Sequence[int]) -> _SymbolicTensor:
    order = [dim % tensor.ndim for dim in dims]
    inverse = invert_permutation(order)
    return tensor.recorder.record_step(
        [tensor], lambda x: [permute_lazy_tensor(x, order)], lambda x: [permute_lazy_tensor(x, inverse)]
    )[0]


def _build_split_and_concat(sizes: Sequence[int], dim: int) -> tuple[_Rearrangement, _Rearrangement]:
    spans = list(zip(accumulate([0, *sizes]), sizes, strict=False))
    return (
        lambda data: [narrow_lazy_tensor(data, dim, start, size) for start, size in spans],
        lambda *parts: [concatenate_lazy_tensors([part for part in parts if part.size] or parts, dim)],
    )


def _trace_split(tensor: _SymbolicTensor, sizes: int | Sequence[int], dim: int = 0) -> list[_SymbolicTensor]:
    length = tensor.shape[dim]
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    if sum(sizes) != length:
        raise ValueError(f"the shape {tensor.lazy.shape} cannot be split into sizes {list(sizes)} along dim {dim}")
    return tensor.recorder.record_step([tensor], *_build_split_and_concat(sizes, dim % tensor.ndim))


def _trace_cat(tensors: Sequence[_SymbolicTensor], dim: int = 0) -> _SymbolicTensor:
    dim %= tensors[0].ndim
    shapes = [tensor.lazy.shape for tensor in tensors]
    if len({with_size(shape, dim, 0) for shape in shapes}) > 1:
        raise ValueError(
            f"the shapes {' and '.join(map(str, dict.fromkeys(shapes)))} cannot be concatenated along dim {dim}"
        )
    split, concat = _build_split_and_concat([shape[dim] for shape in shapes], dim)
    return tensors[0].recorder.record_step(tensors, concat, split)[0]


def _trace_slice(
    tensor: _SymbolicTensor, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> _SymbolicTensor:
    if step != 1:
        raise UntraceableError(f"a slice with step {step}")
    indices = range(tensor.shape[dim])[start:stop]
    return _trace_split(tensor, [indices.start, len(indices), tensor.shape[dim] - indices.start - len(indices)], dim)[1]


def _trace_transpose(tensor: _SymbolicTensor, first: int, second: int) -> _SymbolicTensor:
    order = list(range(tensor.ndim))
    order[first], order[second] = order[second], order[first]
    return _trace_permute(tensor, order)


def _trace_unsqueeze(tensor: _SymbolicTensor, dim: int) -> _SymbolicTensor:
    dim %= tensor.ndim + 1
    return _trace_reshape(tensor, (*tensor.shape[:dim], 1, *tensor.shape[dim:]))


def _trace_squeeze(tensor: _SymbolicTensor, dim: int | None = None) -> _SymbolicTensor:
    dims = range(tensor.ndim) if dim is None else [dim % tensor.ndim]
    return _trace_reshape(tensor, [size for axis, size in enumerate(tensor.shape) if size != 1 or axis not in dims])


def _trace_unbind(tensor: _SymbolicTensor, dim: int = 0) -> list[_SymbolicTensor]:
    return [_trace_squeeze(part, dim) for part in _trace_split(tensor, 1, dim)]


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "view": _trace_reshape,
    "unsafe_view": _trace_reshape,
    "squeeze": _trace_squeeze,
    "unsqueeze": _trace_unsqueeze,
    "permute": _trace_permute,
    "transpose": _trace_transpose,
    "t": lambda tensor: _trace_transpose(tensor, 0, -1),
    "split": _trace_split,
    "split_with_sizes": _trace_split,
    "slice": _trace_slice,
    "unbind": _trace_unbind,
    "cat": _trace_cat,
    "stack": lambda tensors, dim=0: _trace_cat([_trace_unsqueeze(tensor, dim) for tensor in tensors], dim),
    # A change of dtype is left to the write, which checks the range.
    **dict.fromkeys(
        ("alias", "clone", "detach", "to_copy"), lambda tensor: _SymbolicTensor(tensor.recorder, tensor.lazy)
    ),
}
