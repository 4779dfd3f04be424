"""Finds the LoRA factors of a checkpoint, and records the edits of their ranks."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ckptsurgeon.contents.changes import Change
from ckptsurgeon.contents.index import Index
from ckptsurgeon.libraries.peft_api import SAVED_PREFIX
from ckptsurgeon.names.conventions import parse_lora_factor_name
from ckptsurgeon.tensors.lazy import LazyTensor


@dataclass(eq=False, repr=False)
class RankResized(Change):
    """Each layer of an adapter was given one of `ranks`. In a stack of experts, that is the rank of each expert."""

    ranks: Collection[int]


@dataclass(eq=False)
class AlphaRescaled:
    """The step of an `alpha` tensor whose value was recomputed for `rank`. It leaves dependents unchanged."""

    rank: int

    def __call__(self, name: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return inputs[0]


def find_factor_pairs(index: Index) -> dict[tuple[str, str], dict[str, str]]:
    """Map each (module, adapter) to the tensor names of its factors, under the keys "A" and "B"."""
    pairs: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name, entry in index.tensors.items():
        factor = parse_lora_factor_name(name) if "lora" in name else None
        if factor and len(entry.data.shape) > 1:
            pairs[factor.module, factor.adapter][factor.letter] = name
    return pairs


def get_module_name(factor_name: str) -> str:
    """Return the name by which peft's config refers to the module of the tensor `factor_name`."""
    factor = parse_lora_factor_name(factor_name)
    return (factor.module if factor else factor_name).removeprefix(SAVED_PREFIX).replace(".base_layer", "")


def get_original_rank(index: Index, a_name: str) -> int:
    """Return the rank of the factor `a_name` before the edits, or its current rank if an edit added it."""
    original_names = index.lineages[a_name].original_names
    return (index.original.shapes[original_names[0]] if original_names else index.shapes[a_name])[0]


def get_alpha_rank(index: Index, alpha_name: str, a_name: str) -> int:
    """Return the rank by which the tensor `alpha_name` is divided. If the user edited it, that is the current rank."""
    steps = index.lineages[alpha_name].steps
    if not steps:
        return get_original_rank(index, a_name)
    return steps[-1].rank if isinstance(steps[-1], AlphaRescaled) else index.shapes[a_name][0]
