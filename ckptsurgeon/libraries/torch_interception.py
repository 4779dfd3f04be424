"""Intercepting each ATen operator of a forward pass. It uses torch's private dispatch modes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map


class OperatorCall(NamedTuple):
    """A call of an ATen operator that has not run yet."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """The operator's name without its overload, such as "addmm". An in-place operator has no trailing "_"."""
        return str(self.operator.overloadpacket.__name__).removesuffix("_")

    @property
    def reads_values(self) -> bool:
        """Whether the operator reads the values of its operands. A view and `zeros_like` do not."""
        name = self.name
        return not (
            self.operator.is_view or name == "_unsafe_view" or name.startswith("new_") or name.endswith("_like")
        )

    @property
    def operands(self) -> list[torch.Tensor]:
        return list_strided_tensors((self.args, self.kwargs))

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)


type Interceptor = Callable[[OperatorCall], Any]
"""A function that runs the call, and returns its result."""


def list_strided_tensors(value: Any) -> list[torch.Tensor]:
    """Return the non-empty strided tensors in the nested containers of `value`."""
    leaves = [value] if isinstance(value, torch.Tensor) else tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and leaf.numel()]


def map_tensors[Value](function: Callable[[torch.Tensor], torch.Tensor], value: Value) -> Value:
    """Return a copy of the nested containers of `value`, with `function` applied to each tensor."""
    mapped: Value = tree_map(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)
    return mapped


class _InterceptingMode(TorchDispatchMode):
    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._interceptor = interceptor

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call imports dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = OperatorCall(func, args, kwargs or {})
        if torch.is_inference_mode_enabled():  # it bypasses autograd, which otherwise decomposes composite operators
            with self:
                result = func.decompose(*call.args, **call.kwargs)
            if result is not NotImplemented:
                return result
        if call.name == "_grouped_mm" and [operand.ndim for operand in call.operands] == [2, 3, 1]:
            rows, matrices, group_ends = call.operands
            boundaries = [0, *group_ends.tolist()]
            with self:
                return _multiply_groups(rows, matrices, boundaries)
        return self._interceptor(call)


def _multiply_groups(rows: torch.Tensor, matrices: torch.Tensor, boundaries: Sequence[int]) -> torch.Tensor:
    """Compute `grouped_mm` with one matrix product for each group, as a loop over experts does."""
    products = [rows[start:stop].mm(matrices[group]) for group, (start, stop) in enumerate(pairwise(boundaries))]
    padding = rows.new_zeros(len(rows) - boundaries[-1], matrices.shape[-1])
    return torch.cat([*products, padding])


class _UnfusedAttentionMode(TorchFunctionMode):
    """Under any function mode, `nn.MultiheadAttention` avoids its fast path, which is one opaque operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


@contextmanager
def intercept_operators(interceptor: Interceptor) -> Iterator[None]:
    """Pass each operator call of this thread to `interceptor`. Composite ones, such as `linear`, arrive decomposed."""
    with _UnfusedAttentionMode(), _InterceptingMode(interceptor):
        yield
