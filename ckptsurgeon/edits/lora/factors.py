"""The two factors of a LoRA, and the layout in which peft stacks those of several experts."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.slicing import concatenate_lazy_tensors, narrow_lazy_tensor, reshape_lazy_tensor


class FactorPair(NamedTuple):
    a: LazyTensor  # (rank, inputs)
    b: LazyTensor  # (outputs, rank)


def stack_expert_factors(experts: Sequence[FactorPair]) -> FactorPair:
    """Join the factors of `experts`: their A matrices are concatenated, and the columns of their Bs are interleaved."""
    if len(experts) == 1:
        return experts[0]
    output_count, rank = experts[0].b.shape
    b_parts = [reshape_lazy_tensor(factors.b, (output_count, rank, 1)) for factors in experts]
    return FactorPair(
        concatenate_lazy_tensors([factors.a for factors in experts], 0),
        reshape_lazy_tensor(concatenate_lazy_tensors(b_parts, 2), (output_count, rank * len(experts))),
    )


def split_expert_factors(stacked: FactorPair, expert_count: int) -> list[FactorPair]:
    """Invert `stack_expert_factors`."""
    if expert_count == 1:
        return [stacked]
    rank = stacked.a.shape[0] // expert_count
    output_count = stacked.b.shape[0]
    interleaved_b = reshape_lazy_tensor(stacked.b, (output_count, rank, expert_count))
    return [
        FactorPair(
            narrow_lazy_tensor(stacked.a, 0, expert * rank, rank),
            reshape_lazy_tensor(narrow_lazy_tensor(interleaved_b, 2, expert, 1), (output_count, rank)),
        )
        for expert in range(expert_count)
    ]


def raise_optimizer_state_error(name: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
    """The `Rearrangement` of a factor whose new elements have no counterpart in the old one."""
    raise SurgeryError(
        f"The optimizer has no state for the recomputed LoRA factors, such as {escape_control_characters(name)}.",
        f"Reset it with {format_option('optimizer', 'reset')}, or remove it with {format_option('weights_only')}.",
    )
