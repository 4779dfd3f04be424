"""`resize config.r`: the best approximation of an adapter at another rank."""

from collections.abc import Sequence

from ckptsurgeon.contents.approximation import Approximated
from ckptsurgeon.contents.changes import Rearrangement
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.lora_factors import RankResized, get_original_rank
from ckptsurgeon.edits.lora.adapter import LoraLayer
from ckptsurgeon.edits.lora.factorization import Factorizer
from ckptsurgeon.edits.lora.factors import (
    FactorPair,
    raise_optimizer_state_error,
    split_expert_factors,
    stack_expert_factors,
)
from ckptsurgeon.edits.lora.scaling import declare_scalings, get_scaling, read_scaled_adapter
from ckptsurgeon.edits.shapes.arguments import TargetSize
from ckptsurgeon.edits.shapes.resize import create_zero_rows, resize_tensor
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries import peft_api
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.tensors.geometry import with_size
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.slicing import reshape_lazy_tensor


def resize_rank(index: Index, size: TargetSize) -> Index:
    """Give each layer of the adapter `index` the rank `size`, and preserve its scaling.

    A lower rank is the best approximation of `B @ A`. A higher rank has the same product, and can be trained further.
    """
    adapter = read_scaled_adapter(index)
    layers = [layer for layer in adapter.layers if layer.has_factors]
    factorizer = Factorizer()
    values = {}
    steps: dict[str, Rearrangement] = {}
    new_ranks = set()
    for layer in layers:
        a, b = layer.get_factors()
        expert_count = _count_experts(index, layer)
        old_rank = a.shape[0] // expert_count
        rank = _resolve_rank(layer, old_rank, size)
        new_ranks.add(rank)
        if rank == old_rank:
            continue
        experts = split_expert_factors(FactorPair(a, b), expert_count)
        resized = stack_expert_factors([_resize_factors(layer, factors, rank, factorizer) for factors in experts])
        for dim, letter in enumerate("AB"):
            name = layer.names[letter]
            values[name] = resized[dim]
            is_extended = rank > old_rank and expert_count == 1
            steps[name] = _create_state_padding(rank, dim) if is_extended else raise_optimizer_state_error
    edited = index.with_data(values, steps).with_changes(
        Approximated(factorizer.compute_shares), RankResized(new_ranks)
    )
    if adapter.config:
        return edited
    scalings = {layer.module: get_scaling(index, layer, layer.parts["A"].shape[0]) for layer in layers}
    return declare_scalings(edited, layers, scalings)


def _count_experts(index: Index, layer: LoraLayer) -> int:
    """Return the number of matrices whose factors `layer` stacks, which only `target_parameters` can make several."""
    config = layer.config
    if not config.get("target_parameters"):
        return 1
    names = peft_api.list_setting_names(config, layer.base_module)
    declared_ranks = {peft_api.get_lora_rank(index.original.config or config, name) for name in names}
    if len(declared_ranks) > 1:
        raise SurgeryError(
            f"The rank_pattern of {index.label} gives {format_name_list(names)} different ranks, "
            "and only the base model shows which factors belong to each of them.",
            "Merge it with merge-lora, and run extract-lora with the new rank.",
        )
    row_count = get_original_rank(index, layer.names["A"])
    declared_rank = declared_ranks.pop()
    if declared_rank < 1 or row_count % declared_rank:
        raise SurgeryError(
            f"The factor A of {escape_control_characters(layer.module)} has {row_count} rows, "
            f"expected a multiple of its rank in the config, {declared_rank}."
        )
    return row_count // declared_rank


def _resolve_rank(layer: LoraLayer, old_rank: int, size: TargetSize) -> int:
    rank = old_rank + size.amount if size.is_relative else size.amount
    if rank < 1:
        raise SurgeryError(f"The new rank of {escape_control_characters(layer.module)} must be at least 1, not {rank}.")
    return rank


def _resize_factors(layer: LoraLayer, factors: FactorPair, rank: int, factorizer: Factorizer) -> FactorPair:
    """Return one matrix's `factors` at `rank`, in their dtypes, and with the kernel dimensions of a convolution."""
    a, b = factors
    old_rank = a.shape[0]
    if rank > old_rank:
        size = TargetSize(rank, is_relative=False)
        return FactorPair(
            resize_tensor(layer.names["A"], a, size, 0, None), resize_tensor(layer.names["B"], b, size, 1, None)
        )
    matrices = FactorPair(
        reshape_lazy_tensor(a, (old_rank, a.size // old_rank)), reshape_lazy_tensor(b, (b.shape[0], old_rank))
    )
    new_a, new_b = factorizer.factorize_product(layer.module, matrices, rank)
    return FactorPair(
        reshape_lazy_tensor(cast_lazy_tensor(new_a, a.dtype, layer.names["A"]), with_size(a.shape, 0, rank)),
        reshape_lazy_tensor(cast_lazy_tensor(new_b, b.dtype, layer.names["B"]), with_size(b.shape, 1, rank)),
    )


def _create_state_padding(rank: int, dim: int) -> Rearrangement:
    """Return the function that extends a factor's optimizer state with zeros, to `rank` along `dim`."""

    def pad_state(name: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return resize_tensor(name, inputs[0], TargetSize(rank, is_relative=False), dim, create_zero_rows)

    return pad_state
