"""Folds edits of single tensors into few recipe steps, with `{i}` for layer numbers and one step for a whole module."""

import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence

from ckptsurgeon.activations.assignment import strip_layer_numbers
from ckptsurgeon.activations.recipe import RecipeStep
from ckptsurgeon.activations.tensor_edits import NamedEdit
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.rename_rules import Rename
from ckptsurgeon.names.segments import is_number
from ckptsurgeon.names.selectors import Names

# Edits of shapes come first, so that a weight and its bias are then ready for the same split, concat or rename.
_COMMAND_ORDER = ("drop", "duplicate", "scale", "reshape", "permute", "pick", "split", "concat", "rename")
_IN_PLACE_COMMANDS = ("scale", "reshape", "permute", "pick")
_PLACEHOLDERS = "ijk"

type _SegmentKey = tuple[int, int]
"""The index of a name among an edit's inputs and outputs, and the index of a segment in that name."""


def generalize_edits(stages: Sequence[Sequence[NamedEdit]], source_names: Collection[str]) -> list[RecipeStep]:
    """Return steps that make exactly the edits of `stages` to a checkpoint with `source_names`."""
    names = dict.fromkeys(source_names)
    steps = []
    for edits in stages:
        queues: dict[str, deque[NamedEdit]] = defaultdict(deque)  # the pending edits that involve each name
        for edit in edits:
            for name in _list_names(edit):
                queues[name].append(edit)
        while ready_edits := _find_ready_edits(queues):
            rule, covered_edits = _find_widest_rule(ready_edits, Names(names, ""))
            steps.append(_format_step(rule))
            for edit in covered_edits:
                for name in _list_names(edit):
                    queues[name].popleft()
                _update_names(names, edit)
    return steps


def _list_names(edit: NamedEdit) -> tuple[str, ...]:
    return (*edit.inputs, *edit.outputs)


def _update_names(names: dict[str, None], edit: NamedEdit) -> None:
    if edit.command not in (*_IN_PLACE_COMMANDS, "duplicate"):
        for name in edit.inputs:
            del names[name]
    names.update(dict.fromkeys(edit.outputs))


def _find_ready_edits(queues: Mapping[str, deque[NamedEdit]]) -> list[NamedEdit]:
    """Return the edits that wait for no other edit, of the earliest command in `_COMMAND_ORDER` that has any."""
    first_edits = dict.fromkeys(queue[0] for queue in queues.values() if queue)
    ready_edits = [edit for edit in first_edits if all(queues[name][0] == edit for name in _list_names(edit))]
    command = min((edit.command for edit in ready_edits), key=_COMMAND_ORDER.index, default=None)
    return [edit for edit in ready_edits if edit.command == command]


def _find_widest_rule(edits: Sequence[NamedEdit], names: Names) -> tuple[NamedEdit, list[NamedEdit]]:
    """Return the pattern of the first edit that covers most of `edits`, and touches no other tensor in `names`."""
    allowed_edits = set(edits)
    expansions = [(rule, _expand_rule(rule, names)) for rule in _iter_rules(edits[0], edits)]
    valid_rules = [(rule, covered) for rule, covered in expansions if covered and allowed_edits.issuperset(covered)]
    if not valid_rules:
        raise SurgeryError(
            f"No recipe step can select {format_name_list(edits[0].inputs)}, since the name reads as a pattern.",
            "Rename the modules or tensors whose names contain braces, commas or *.",
        )
    return max(valid_rules, key=lambda candidate: len(candidate[1]))


def _iter_rules(edit: NamedEdit, other_edits: Sequence[NamedEdit]) -> Iterator[NamedEdit]:
    """Yield `edit` with its layer numbers as placeholders and its common trailing segments removed, in each way."""
    segments = [name.split(".") for name in _list_names(edit)]
    layer_indices = _find_layer_indices(edit, other_edits)
    subsets = (itertools.combinations(layer_indices, count) for count in range(len(layer_indices), -1, -1))
    patterns = [_insert_placeholders(segments, subset) for subset in itertools.chain.from_iterable(subsets)]
    for stripped_count in range(_count_strippable_segments(edit, segments), -1, -1):
        for pattern in patterns:
            names = tuple(".".join(name[: len(name) - stripped_count]) for name in pattern)
            yield edit._replace(inputs=names[: len(edit.inputs)], outputs=names[len(edit.inputs) :])


def _count_strippable_segments(edit: NamedEdit, segments: Sequence[Sequence[str]]) -> int:
    if edit.command in _IN_PLACE_COMMANDS:
        return 0
    common_count = _count_common_segments([name[::-1] for name in segments])
    # Only a rename accepts an empty prefix.
    return common_count if edit.command == "rename" else min(common_count, min(map(len, segments)) - 1)


def _find_layer_indices(edit: NamedEdit, other_edits: Sequence[NamedEdit]) -> list[list[_SegmentKey]]:
    """Return each set of numbers in the names of `edit` that change together, by equal amounts, in another edit.

    A model may have only one layer of a kind, so the sets of other numbers that are equal in all names follow.
    """
    template = list(map(strip_layer_numbers, _list_names(edit)))
    numbers = _find_numbers(edit)
    layer_indices: dict[_SegmentKey, list[_SegmentKey]] = {}
    for other in other_edits:
        if list(map(strip_layer_numbers, _list_names(other))) != template:
            continue
        changes = {key: number - numbers[key] for key, number in _find_numbers(other).items()}
        keys = [key for key, change in changes.items() if change]
        is_one_index = sum(name_index == 0 for name_index, _ in keys) == 1
        if is_one_index and len({changes[key] for key in keys}) == 1:
            layer_indices.setdefault(keys[0], keys)
    varying_keys = {key for keys in layer_indices.values() for key in keys}
    keys_by_name = [[key for key in numbers if key[0] == name_index] for name_index in range(len(template))]
    constant_indices = [
        list(keys)
        for keys in zip(*keys_by_name, strict=False)
        if varying_keys.isdisjoint(keys) and len({numbers[key] for key in keys}) == 1
    ]
    return sorted([*sorted(layer_indices.values()), *constant_indices][: len(_PLACEHOLDERS)])


def _find_numbers(edit: NamedEdit) -> dict[_SegmentKey, int]:
    return {
        (name_index, segment_index): int(segment)
        for name_index, name in enumerate(_list_names(edit))
        for segment_index, segment in enumerate(name.split("."))
        if is_number(segment)
    }


def _insert_placeholders(
    segments: Sequence[Sequence[str]], layer_indices: Sequence[list[_SegmentKey]]
) -> list[list[str]]:
    pattern = [list(name) for name in segments]
    for placeholder, keys in zip(_PLACEHOLDERS, layer_indices, strict=False):
        first_number = int(segments[0][keys[0][1]])
        for name_index, segment_index in keys:
            offset = int(segments[name_index][segment_index]) - first_number
            pattern[name_index][segment_index] = f"{{{placeholder}{offset:+}}}" if offset else f"{{{placeholder}}}"
    return pattern


def _expand_rule(rule: NamedEdit, names: Names) -> list[NamedEdit]:
    """Return the edits that the patterns of `rule` would make to `names`, or nothing if the rule would fail."""
    first_pattern = rule.inputs[0]
    try:
        moves = [dict(Rename(first_pattern, pattern).iter_renames(names)) for pattern in _list_names(rule)]
        match_counts = {len(list(Rename(pattern, pattern).iter_renames(names))) for pattern in rule.inputs}
    except SurgeryError:
        return []
    if len(match_counts) > 1:
        return []
    expansions = [tuple(renames[name] for renames in moves) for name in moves[0]]
    input_count = len(rule.inputs)
    return [rule._replace(inputs=expanded[:input_count], outputs=expanded[input_count:]) for expanded in expansions]


def _format_step(rule: NamedEdit) -> RecipeStep:
    patterns = [_join_patterns(names) for names in (rule.inputs, rule.outputs) if names]
    return RecipeStep(rule.command, (*patterns, *rule.arguments), dict(rule.options))


def _join_patterns(patterns: Sequence[str]) -> str:
    """Return one pattern that lists the differing segments of `patterns` in braces, such as `attn.{q,k,v}.weight`."""
    if len(patterns) == 1:
        return patterns[0]
    segments = [pattern.split(".") for pattern in patterns]
    first = segments[0]
    start = _count_common_segments([name[:-1] for name in segments])
    suffix_count = _count_common_segments([name[:start:-1] for name in segments])
    alternatives = ",".join(".".join(name[start : len(name) - suffix_count]) for name in segments)
    return ".".join([*first[:start], f"{{{alternatives}}}", *first[len(first) - suffix_count :]])


def _count_common_segments(names: Sequence[Sequence[str]]) -> int:
    """Return the number of leading segments that are equal in all `names`."""
    return len(list(itertools.takewhile(lambda column: len(set(column)) == 1, zip(*names, strict=False))))
