"""Finds the source name for each destination name. Tensors are never paired by shape or by order."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.names.ambiguity import (
    AmbiguityValidator,
)
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.prefix_matcher import PrefixMatcher, SourceIndex
from ckptsurgeon.names.prefix_swaps import PrefixSwap
from ckptsurgeon.names.rename_rules import plan_renames
from ckptsurgeon.text import format_count


@dataclass
class NameMatching:
    """The result of `match_names`."""

    sources: dict[str, str]  # destination name -> source name, for every name that matches, selected or not
    swap: PrefixSwap = field(default_factory=PrefixSwap)
    notes: list[str] = field(default_factory=list)
    moves: Mapping[str, str] = field(default_factory=dict)  # source name -> its name after `rename`


def plan_source_renames(source: SourceIndex, rename: Mapping[str, str] | None) -> Mapping[str, str]:
    """Map each source name that the user's `rename` rules match to its new name."""
    if rename is not None and not isinstance(rename, Mapping):
        value = repr(rename) if isinstance(rename, str) else f"a {type(rename).__name__}"
        raise SurgeryError(f'rename must be a dict or "auto", not {value}.', 'Pass rules as rename={"old": "new"}.')
    return plan_renames(source.names, rename.items()) if rename else {}


def map_to_original_names(names: Collection[str], moves: Mapping[str, str]) -> dict[str, str]:
    """Map each name after `moves` to its original in `names`. On a collision, the renamed name takes precedence."""
    unchanged = {name: name for name in names if name not in moves}
    renamed = {new_name: old_name for old_name, new_name in moves.items() if old_name in names}
    return unchanged | renamed


def match_names(
    source: SourceIndex,
    destination: Destination,
    selected: Collection[str],
    moves: Mapping[str, str],
    *,
    swap_prefix: bool = True,
    offers_rename: bool = True,
) -> NameMatching:
    """Match source names to destination names: apply `moves`, replace one prefix if that helps, then try aliases.

    Args:
        source: The tensors to be read.
        destination: The tensors to be written.
        selected: The destination names that the caller will write.
        moves: Maps source names to their names after the user's rename rules.
        swap_prefix: Whether a prefix may be replaced.
        offers_rename: Whether the caller has a `rename` argument that error messages can suggest.
    """
    original_names = map_to_original_names(source.tensors, moves)
    notes = [f"{format_count(len(moves), 'source name')} renamed by the rules"] if moves else []
    if original_names.keys() == destination.tensors.keys():
        return NameMatching({name: original_names[name] for name in destination.tensors}, PrefixSwap(), notes, moves)

    matcher = PrefixMatcher(source, destination, selected, original_names, set(moves.values()))
    validator = AmbiguityValidator(matcher, offers_rename)
    attempt, conflicting_swap = matcher.find_best_attempt() if swap_prefix else (matcher.try_swap(PrefixSwap()), None)
    if conflicting_swap is not None:
        raise validator.build_ambiguity_error(attempt, conflicting_swap)
    validator.validate_unique_aliases(attempt)
    if swap_prefix:
        validator.validate_unique_source_prefix(attempt)
        validator.validate_no_unused_exact_name(attempt)
    notes += matcher.describe_attempt(attempt)
    sources = {name: original_names[matches[0]] for name, matches in attempt.matches.items() if len(matches) == 1}
    return NameMatching(sources, attempt.swap, notes, moves)
