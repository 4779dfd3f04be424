"""The pick, permute and reshape commands, which select or rearrange the elements of a tensor."""

import math
from collections.abc import Sequence

from ckptsurgeon.edits.shapes.arguments import normalize_dim
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.tensors.index_select import IndexSelectTensor
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.tensors.permutation import permute_lazy_tensor
from ckptsurgeon.tensors.slicing import reshape_lazy_tensor


def pick_slices(name: str, data: LazyTensor, index_ranges: Sequence[range], dim: int) -> LazyTensor:
    """Return the slices of `data` along `dim` at the indices in `index_ranges`, as `torch.index_select` does."""
    dim = normalize_dim(name, data, dim)
    size = data.shape[dim]
    if not any(index_ranges):
        raise SurgeryError(
            f"The indices for {escape_control_characters(name)} are empty, but pick requires at least one index."
        )
    for index_range in filter(None, index_ranges):
        for bound in (index_range[0], index_range[-1]):
            if not -size <= bound < size:
                raise SurgeryError(
                    f"{escape_control_characters(name)} has shape {data.shape}, "
                    f"so it has no index {bound} in dimension {dim}."
                )
    return IndexSelectTensor(data, dim, index_ranges)


def permute_tensor(name: str, data: LazyTensor, dims: Sequence[int]) -> LazyTensor:
    order = [dim + len(dims) if dim < 0 else dim for dim in dims]
    if sorted(order) != list(range(len(data.shape))):
        raise SurgeryError(
            f"{escape_control_characters(name)} has shape {data.shape}, "
            f"and dims={tuple(dims)} is not a permutation of its dimensions.",
            "List each dimension exactly once, "
            "and select only tensors whose number of dimensions equals the length of dims.",
        )
    return permute_lazy_tensor(data, order)


def reshape_tensor(name: str, data: LazyTensor, shape: Shape) -> LazyTensor:
    has_inferred_size = -1 in shape
    explicit_count = abs(math.prod(shape))
    sizes = tuple(data.size // (explicit_count or 1) if size == -1 else size for size in shape)
    if math.prod(sizes) != data.size or (has_inferred_size and not explicit_count):
        expected = f"a multiple of {explicit_count:,}" if has_inferred_size else f"{explicit_count:,}"
        raise SurgeryError(
            f"{escape_control_characters(name)} has shape {data.shape} with {data.size:,} elements, "
            f"but the new shape {shape} requires {expected}.",
            "Check the shape, and select only tensors that match it, such as the weights without their biases.",
        )
    return reshape_lazy_tensor(data, sizes)
