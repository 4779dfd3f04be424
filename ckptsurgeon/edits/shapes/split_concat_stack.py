"""The split, concat, unstack and stack commands, which replace a tensor with its parts, or parts with one tensor."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from itertools import accumulate

from ckptsurgeon.contents.changes import Rearrangement, Recombined
from ckptsurgeon.contents.entries import TensorEntry, TieMarker, ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.new_entries import build_collision_error
from ckptsurgeon.edits.selection import find_implicitly_matched_state, get_plain_tensors
from ckptsurgeon.edits.shapes.arguments import normalize_dim
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.part_rules import (
    build_missing_parts_error,
    expand_part_patterns,
    group_parts_by_target,
    plan_part_renames,
)
from ckptsurgeon.tensors.geometry import with_size
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.tensors.slicing import concatenate_lazy_tensors, narrow_lazy_tensor, reshape_lazy_tensor
from ckptsurgeon.tensors.threads import with_bounded_depth

_MAX_EXAMPLE_COUNT = 3

type RecombinationPlan = dict[tuple[str, ...], dict[str, Rearrangement]]
"""Input names -> result name -> the function that computes that result from those inputs."""


def split_tensors(index: Index, old: str, new: str, dim: int, sizes: Sequence[int] | None) -> Index:
    part_count = len(expand_part_patterns(new))
    if sizes is not None and (len(sizes) != part_count or min(sizes) < 1):
        raise SurgeryError(
            f"{new!r} names {part_count} parts, so it requires {part_count} sizes of at least 1, not {list(sizes)}."
        )

    def plan_parts(name: str, data: LazyTensor) -> list[Rearrangement]:
        split_dim = normalize_dim(name, data, dim)
        part_sizes = sizes or [data.shape[split_dim] // part_count] * part_count
        if sum(part_sizes) != data.shape[split_dim]:
            expected = f"{part_count} equal parts" if sizes is None else " + ".join(map(str, sizes))
            raise SurgeryError(
                f"{escape_control_characters(name)} has shape {data.shape}, "
                f"so dimension {split_dim} cannot be split into {expected}.",
                f"Pass sizes that sum to {data.shape[split_dim]}, or another dimension.",
            )
        starts = accumulate(part_sizes, initial=0)
        return [partial(_narrow_input, split_dim, start, size) for start, size in zip(starts, part_sizes, strict=False)]

    return _replace_tensors_with_parts(index, old, new, plan_parts)


def unstack_tensors(index: Index, old: str, new: str, dim: int) -> Index:
    part_count = len(expand_part_patterns(new))

    def plan_parts(name: str, data: LazyTensor) -> list[Rearrangement]:
        stack_dim = normalize_dim(name, data, dim)
        if data.shape[stack_dim] != part_count:
            raise SurgeryError(
                f"{escape_control_characters(name)} has shape {data.shape}, "
                f"with {data.shape[stack_dim]} parts in dimension "
                f"{stack_dim}, but {new!r} names {part_count}.",
                f"Specify {data.shape[stack_dim]} part names, or another dimension.",
            )
        return [partial(_select_slice, stack_dim, slice_index) for slice_index in range(part_count)]

    return _replace_tensors_with_parts(index, old, new, plan_parts)


def concat_tensors(index: Index, old: str, new: str, dim: int) -> Index:
    def plan_join(parts: Mapping[str, LazyTensor]) -> Rearrangement:
        name, first = next(iter(parts.items()))
        concat_dim = normalize_dim(name, first, dim)
        _validate_compatible_parts(
            parts, lambda shape: (len(shape), with_size(shape, concat_dim, 0)), f"joined along dimension {concat_dim}"
        )
        return partial(_concatenate_inputs, concat_dim)

    return _replace_parts_with_joined_tensor(index, old, new, plan_join)


def stack_tensors(index: Index, old: str, new: str, dim: int) -> Index:
    def plan_join(parts: Mapping[str, LazyTensor]) -> Rearrangement:
        name, first = next(iter(parts.items()))
        result_ndim = len(first.shape) + 1
        if not -result_ndim <= dim < result_ndim:
            raise SurgeryError(
                f"{escape_control_characters(name)} has shape {first.shape}, "
                f"so the stacked tensor has no dimension {dim}. Expected {-result_ndim} to {result_ndim - 1}."
            )
        _validate_compatible_parts(parts, lambda shape: shape, "stacked")
        return partial(_stack_inputs, dim % result_ndim)

    return _replace_parts_with_joined_tensor(index, old, new, plan_join)


def _replace_tensors_with_parts(
    index: Index, old: str, new: str, plan_parts: Callable[[str, LazyTensor], Sequence[Rearrangement]]
) -> Index:
    """Replace each tensor that `old` matches with its parts. `plan_parts` returns the function for each part."""
    moves_by_part = plan_part_renames(index.names, old, expand_part_patterns(new))
    implicit_state = find_implicitly_matched_state(index, moves_by_part[0])
    names = [name for name in moves_by_part[0] if name not in implicit_state]
    plan: RecombinationPlan = {}
    for name, data in get_plain_tensors(index, names).items():
        part_names = [moves[name] for moves in moves_by_part]
        results = dict(zip(part_names, plan_parts(name, data), strict=True))
        if len(results) < len(part_names):
            raise SurgeryError(f"{new!r} assigns the same name to two parts of {escape_control_characters(name)}.")
        plan[(name,)] = results
    return recombine_tensors(index, plan)


def _replace_parts_with_joined_tensor(
    index: Index, old: str, new: str, plan_join: Callable[[Mapping[str, LazyTensor]], Rearrangement]
) -> Index:
    """Replace each group of parts that `old` names with one tensor. `plan_join` returns the function for it."""
    groups = group_parts_by_target(index.names, old, new)
    implicit_state = find_implicitly_matched_state(index, {name for parts in groups.values() for name in parts if name})
    plan: RecombinationPlan = {}
    for target, parts in groups.items():
        names = tuple(filter(None, parts))
        if implicit_state.issuperset(names):
            continue
        if len(names) < len(parts) or not target:
            raise build_missing_parts_error(target, old, parts)
        tensors = get_plain_tensors(index, names)
        non_tensors = [name for name in names if name not in tensors]
        if non_tensors:
            raise SurgeryError(
                f"Cannot create {escape_control_characters(target)}: "
                f"its part {format_name_list(non_tensors)} is not a tensor."
            )
        plan[names] = {target: plan_join(tensors)}
    return recombine_tensors(index, plan)


def _validate_compatible_parts(
    parts: Mapping[str, LazyTensor], shape_key: Callable[[Shape], Hashable], action: str
) -> None:
    """Raise unless all `parts` have the same dtype and the same `shape_key`. `action` is for the message."""
    first_names: dict[Hashable, str] = {}
    for name, data in parts.items():
        first_names.setdefault((data.dtype, shape_key(data.shape)), name)
    if len(first_names) > 1:
        examples = list(first_names.values())[:_MAX_EXAMPLE_COUNT]
        details = ", ".join(
            f"{escape_control_characters(name)} is {parts[name].dtype} {parts[name].shape}" for name in examples
        )
        raise SurgeryError(f"The parts cannot be {action}, because their dtypes or shapes differ: {details}.")


def _narrow_input(dim: int, start: int, size: int, name: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
    return narrow_lazy_tensor(inputs[0], dim, start, size)


def _concatenate_inputs(dim: int, name: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
    return concatenate_lazy_tensors(inputs, dim)


def _select_slice(dim: int, slice_index: int, name: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
    shape = inputs[0].shape
    return reshape_lazy_tensor(narrow_lazy_tensor(inputs[0], dim, slice_index, 1), shape[:dim] + shape[dim + 1 :])


def _stack_inputs(dim: int, name: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
    shape = inputs[0].shape
    return concatenate_lazy_tensors(
        [reshape_lazy_tensor(part, (*shape[:dim], 1, *shape[dim:])) for part in inputs], dim
    )


def recombine_tensors(index: Index, plan: RecombinationPlan) -> Index:
    """Replace each group of inputs in `plan` with its results, which are inserted at the index of the first input.

    Results that are computed from tied inputs are tied too.
    """
    consumed_names = dict.fromkeys(name for names in plan for name in names)
    _validate_complete_ties(index, consumed_names)
    groups_by_first_name = {names[0]: names for names in plan}
    tie_markers: dict[Hashable, TieMarker] = {}
    entries: dict[str, TensorEntry | ValueEntry] = {}
    for name, entry in index.entries.items():
        if name not in consumed_names:
            entries[name] = entry
        elif name in groups_by_first_name:
            group = groups_by_first_name[name]
            inputs = [index.tensors[input_name] for input_name in group]
            for result_index, (target, rearrange) in enumerate(plan[group].items()):
                if target in entries or (target in index.entries and target not in consumed_names):
                    raise build_collision_error(target)
                tie = _get_result_tie(tie_markers, inputs, result_index)
                data = with_bounded_depth(rearrange(target, [part.data for part in inputs]))
                entries[target] = TensorEntry(data, tie, inputs[0].format_details)
    return index.with_changes(_build_change_record(plan), entries=entries)


def _validate_complete_ties(index: Index, names: Collection[str]) -> None:
    for name, group in index.find_ties(names).items():
        unselected = [alias for alias in group if alias not in names]
        if name in names and unselected:
            raise SurgeryError(
                f"{escape_control_characters(name)} is tied to {format_name_list(unselected)}, "
                "which the edit does not select.",
                "Select all names of the tie, or drop the unselected names first.",
            )


def _get_result_tie(
    tie_markers: dict[Hashable, TieMarker], inputs: Sequence[TensorEntry], result_index: int
) -> TieMarker | None:
    """Return the tie marker for result `result_index` of `inputs`, cached in `tie_markers`, or None if untied."""
    if inputs[0].tie is None:
        return None
    return tie_markers.setdefault((result_index, *(part.identity for part in inputs)), TieMarker())


def _build_change_record(plan: RecombinationPlan) -> Recombined:
    return Recombined(
        {target: (names, rearrange) for names, results in plan.items() for target, rearrange in results.items()}
    )
