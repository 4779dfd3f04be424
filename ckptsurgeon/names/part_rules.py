"""Rename rules that list several parts in braces, such as `h.{i}.{q,k,v}` and `experts.{0..127}.w1`."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.patterns import expand_braces
from ckptsurgeon.names.rename_rules import Rename, plan_renames, restrict_names, validate_unique_new_names
from ckptsurgeon.names.selectors import Names


def expand_part_patterns(pattern: str) -> list[str]:
    """Expand the braces of `pattern` into one pattern per part."""
    patterns = [text for text, _ in expand_braces(pattern, with_ranges=True)]
    if patterns == [pattern]:
        raise SurgeryError(
            f"The parts pattern {pattern!r} must name the parts in braces, as 'layers.{{i}}.{{q,k,v}}' does."
        )
    return patterns


def plan_part_renames(names: Names, old: str, parts: Sequence[str]) -> list[dict[str, str]]:
    """For each pattern in `parts`, map each name that `old` matches to its new name."""
    first_moves = plan_renames(names, [(old, parts[0])])
    matched = restrict_names(names, first_moves)
    return [first_moves, *(plan_renames(matched, [(old, part)]) for part in parts[1:])]


def group_parts_by_target(names: Names, old: str, new: str) -> dict[str, list[str | None]]:
    """Map each new name to the names of its parts, with None for a missing part."""
    patterns = expand_part_patterns(old)
    # Searching all names for each of hundreds of experts is slow, so search only those with the rarest segment.
    names_by_segment: dict[str, list[str]] = defaultdict(list)
    for name in names.all:
        for segment in set(name.split(".")):
            names_by_segment[segment].append(name)
    parts: dict[str, list[str | None]] = defaultdict(lambda: [None] * len(patterns))
    for index, pattern in enumerate(patterns):
        literal_segments = [] if pattern.startswith("re:") else re.findall(r"(?:^|(?<=\.))\w+(?=\.|$)", pattern)
        candidates = min((names_by_segment[segment] for segment in literal_segments), key=len, default=None)
        moves = dict(Rename(pattern, new).iter_renames(restrict_names(names, candidates)))
        validate_unique_new_names(moves)
        for name, target in moves.items():
            parts[target][index] = name
    if not parts:
        raise names.build_no_match_error(patterns[0])
    return parts


def build_missing_parts_error(target: str, old: str, parts: Sequence[str | None]) -> SurgeryError:
    """Return the error for a `target` of which some `parts` are None."""
    missing_patterns = [text for text, name in zip(expand_part_patterns(old), parts, strict=True) if name is None]
    return SurgeryError(
        f"{escape_control_characters(target) or 'A tensor without a name'} cannot be built: "
        f"{old!r} names {len(parts)} parts, but only "
        f"{len(parts) - len(missing_patterns)} can be found. No tensor matches {format_name_list(missing_patterns)}.",
        "List only the parts that exist, and select only tensors for which all parts exist, such as the weights.",
    )
