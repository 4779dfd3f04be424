"""Matches selectors against the names of a checkpoint or a model. A selector without a match is an error."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import TypeGuard

lazy from torch import Tensor, nn

from ckptsurgeon.errors import SurgeryError, escape_control_characters, issue_warning
from ckptsurgeon.libraries.class_names import isinstance_by_name
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.patterns import Pattern, PatternMatch, compile_regex, expand_braces
from ckptsurgeon.names.segments import is_number, with_ancestors
from ckptsurgeon.names.suggestions.typos import suggest_similar_names
from ckptsurgeon.names.ties import Ties

type Selector = str | type[nn.Module] | nn.Module | Tensor | Collection[Selector]

_MAX_LINEAR_SEARCHES = 3
_SELECTOR_COLLECTIONS = (list, tuple, set, frozenset, KeysView, ValuesView)


class MatchKind(IntEnum):
    """How directly a selector matched a tensor."""

    INDIRECT = 0  # through an ancestor module, a wildcard, or the computed weight that it stores
    NAMED = 1  # the selector contains the tensor's own name, or matches only optimizer state


@dataclass
class Selection:
    selected: dict[str, MatchKind]  # in the order of `Names.all`
    excluded: Collection[str]

    def without_names(self, excluded: Collection[str]) -> Selection:
        selected = {name: match_kind for name, match_kind in self.selected.items() if name not in excluded}
        if not selected:
            raise SurgeryError(f"All selected names are also excluded: {format_name_list(self.selected)}.")
        return Selection(selected, excluded)

    def validate_no_split_ties(self, ties: Ties) -> None:
        """Raise if one name of a tie is selected and another is excluded."""
        for name in self.excluded:
            for alias in ties.get(name, ()):
                if alias in self.selected:
                    raise SurgeryError(
                        f"{escape_control_characters(alias)} is selected and {escape_control_characters(name)} is "
                        "excluded, but they are tied: both names refer to one tensor.",
                        f"Exclude both or neither; the tie's names are {format_name_list(ties[name])}.",
                    )


class Names:
    """The names that selectors choose from. `ModelNames` adds the selectors that need a model's modules."""

    def __init__(self, names: Collection[str], label: str) -> None:
        self.all = names
        self.label = label
        self._search_count = 0

    def get_selector_aliases(self) -> Mapping[str, str]:
        """Map tensor names to a second name that selectors also match, such as `weight` for a pruned `weight_orig`."""
        return {}

    def refine_match_kinds(self, matches: Iterable[tuple[str, MatchKind]]) -> Iterable[tuple[str, MatchKind]]:
        """Return the `matches` of one pattern unchanged. An override may upgrade each `MatchKind`."""
        return matches

    def select_names(self, only: Selector | None = None, exclude: Selector | None = None) -> Selection:
        excluded = {} if exclude is None else self.find_matches(exclude)
        if only is None:
            selected = dict.fromkeys(self.all, MatchKind.INDIRECT)
            if not selected:
                raise SurgeryError(f"{self.label} is empty.")
        else:
            selected = self.find_matches(only)
            if not selected:
                raise SurgeryError("The list of selectors is empty.", "To select all tensors, omit the argument.")
            selected = {name: selected[name] for name in filter(selected.__contains__, self.all)}
        return Selection(selected, {}).without_names(excluded) if excluded else Selection(selected, excluded)

    def match_rules[Choice](self, rules: Iterable[tuple[Selector, Choice]]) -> dict[str, tuple[Choice, MatchKind]]:
        """Map each matched name to the value of the first rule that matches it, and to that match's `MatchKind`."""
        assigned: dict[str, tuple[Choice, MatchKind]] = {}
        for selector, value in rules:
            matches = self.find_matches(selector)
            if assigned.keys() >= matches.keys():
                description = _describe_selector(selector)
                issue_warning(
                    f"The rule for {description} never applies: earlier rules match all its names. Move it before them."
                )
            for name, match_kind in matches.items():
                assigned.setdefault(name, (value, match_kind))
        return assigned

    def find_matches(self, selector: Selector) -> dict[str, MatchKind]:
        """Return the names that `selector` matches. Raise if it, or an item of a collection, matches nothing."""
        if _is_selector_collection(selector):
            return merge_match_kinds(
                pair for item in flatten_selector(selector) for pair in self.find_matches(item).items()
            )
        if not isinstance(selector, str) or selector.startswith(("type:", "is:")):
            return self.find_module_matches(selector)
        if not selector.strip(". "):
            raise SurgeryError(
                "A selector is empty: it contains only dots or spaces.", "To select everything, use '*'."
            )
        if selector.startswith("re:"):
            matches = merge_match_kinds(self.refine_match_kinds(self._match_regex(selector)))
        else:
            matches = merge_match_kinds(self._match_alternatives(selector))
        if not matches:
            raise self.build_no_match_error(selector)
        return matches

    def find_module_matches(self, selector: object) -> dict[str, MatchKind]:
        """Match a selector that needs a model: `type:`, `is:`, a module, a class or a tensor. The base class raises."""
        raise SurgeryError(
            f"{self.label} contains names but no modules, so {_describe_selector(selector)} cannot be matched in it.",
            "Select by name instead, with a selector such as '*.attn'.",
        )

    def _match_regex(self, selector: str) -> Iterator[tuple[str, MatchKind]]:
        regex = compile_regex(selector)
        ends_with_wildcard = ".*" in selector[-3:]
        for alias, name in self._sorted_aliases:
            match = regex.search(alias)
            if match:
                ends_in_last_segment = match.end() > alias.rfind(".") + 1
                is_named = ends_in_last_segment and not ends_with_wildcard and alias is name
                yield name, MatchKind.NAMED if is_named else MatchKind.INDIRECT

    def _match_alternatives(self, selector: str) -> Iterator[tuple[str, MatchKind]]:
        """Yield the matches of a pattern selector. Warn if only some of its `{a,b}` alternatives match."""
        has_match_by_choice: dict[str, bool] = {}
        for text, choices in expand_braces(selector):
            pattern = Pattern(text)
            matches = list(self.refine_match_kinds(self.iter_matching_names(pattern))) if pattern.text else []
            for choice in choices:
                has_match_by_choice[choice] = bool(matches) or has_match_by_choice.get(choice, False)
            yield from matches
        unmatched_choices = [choice for choice, has_match in has_match_by_choice.items() if not has_match]
        if unmatched_choices and any(has_match_by_choice.values()):
            issue_warning(f"In {selector!r}, nothing in {self.label} matches {', '.join(unmatched_choices)}.")

    def iter_matching_names(self, pattern: Pattern, prefix: str = "") -> Iterator[tuple[str, MatchKind]]:
        """Yield each name that `pattern` matches after `prefix`, with its `MatchKind`."""
        for alias, name, match in self.iter_pattern_matches(pattern, prefix):
            is_named = alias is name and match.end == len(name) and pattern.has_literal_end
            yield name, MatchKind.NAMED if is_named else MatchKind.INDIRECT

    def iter_pattern_matches(self, pattern: Pattern, prefix: str = "") -> Iterator[tuple[str, str, PatternMatch]]:
        """Yield (name or alias, tensor name, `PatternMatch`) for each match of `pattern` after `prefix`.

        A binary search limits the candidates to those that begin with the pattern's literal prefix.
        """
        literal_prefix = prefix + pattern.literal_prefix
        candidates = self._get_sorted_aliases_for_prefix(literal_prefix)
        for index in range(bisect_left(candidates, (literal_prefix,)), len(candidates)):
            alias, name = candidates[index]
            if not alias.startswith(literal_prefix):
                break
            match = pattern.match(alias, self.get_negative_indices, len(prefix))
            if match:
                yield alias, name, match

    def _get_sorted_aliases_for_prefix(self, prefix: str) -> list[tuple[str, str]]:
        """Return at least the items of `_sorted_aliases` that begin with `prefix`.

        The first searches filter the names before sorting, since sorting all of them is faster only for many patterns.
        """
        self._search_count += 1
        if not prefix or self._search_count > _MAX_LINEAR_SEARCHES:
            return self._sorted_aliases
        return self._sort_with_aliases([name for name in self.all if name.startswith(prefix)])

    def _sort_with_aliases(self, names: Iterable[str]) -> list[tuple[str, str]]:
        pairs = [(name, name) for name in names]
        pairs += [(alias, name) for name, alias in self.get_selector_aliases().items()]
        return sorted(pairs)

    def get_negative_indices(self, prefix: str) -> Mapping[str, int]:
        """Map each numbered child of `prefix` to its negative index: -1 for the last."""
        return self.negative_indices.get(prefix, {})

    @cached_property
    def _sorted_aliases(self) -> list[tuple[str, str]]:
        """Sorted pairs of (name or alias, tensor name)."""
        return self._sort_with_aliases(self.all)

    @cached_property
    def negative_indices(self) -> dict[str, dict[str, int]]:
        """For each prefix, the negative index of each of its numbered children."""
        children_by_prefix = defaultdict(list)
        for path in self.paths:
            parent, dot, segment = path.rpartition(".")
            if is_number(segment):
                children_by_prefix[parent + dot].append(segment)
        return {
            prefix: assign_negative_indices(sorted(children, key=int))
            for prefix, children in children_by_prefix.items()
        }

    @cached_property
    def paths(self) -> Collection[str]:
        """All names, and the paths of their ancestor modules."""
        return with_ancestors(self.all)

    def build_no_match_error(self, selector: str) -> SurgeryError:
        query = selector.removeprefix("re:").strip("*.")
        candidates = self.paths
        if selector.startswith(("*", "re:")):
            depth = query.count(".") + 1
            candidates = dict.fromkeys("*." + ".".join(path.split(".")[-depth:]) for path in self.paths)
        return SurgeryError(f"{selector!r} matches nothing in {self.label}.", suggest_similar_names(query, candidates))


def flatten_selector(selector: Selector) -> list[Selector]:
    """Return the individual selectors in arbitrarily nested collections."""
    if _is_selector_collection(selector):
        return [item for part in selector for item in flatten_selector(part)]
    return [selector]


def includes_role(selector: Selector | None, role: str) -> bool:
    """Whether `selector` is or contains `role`, such as "is:buffer"."""
    parts = () if selector is None else flatten_selector(selector)
    return any(isinstance(part, str) and part.strip() == role for part in parts)


def _is_selector_collection(selector: object) -> TypeGuard[Collection[Selector]]:
    """Whether `selector` is a collection of selectors.

    A dict counts only if its values are tensors, as in the result of `select`. Any other dict is probably a rule table.
    """
    if isinstance(selector, dict):
        return all(isinstance_by_name(value, "Tensor") for value in selector.values())
    return isinstance(selector, _SELECTOR_COLLECTIONS)


def _describe_selector(selector: object) -> str:
    """Return `repr(selector)`, except for a tensor, whose `repr` would print its values."""
    return f"the given {type(selector).__name__}" if isinstance_by_name(selector, "Tensor") else repr(selector)


def assign_negative_indices(children: Sequence[str]) -> dict[str, int]:
    return {child: index - len(children) for index, child in enumerate(children)}


def merge_match_kinds(pairs: Iterable[tuple[str, MatchKind]]) -> dict[str, MatchKind]:
    """Map each name in `pairs` to its highest `MatchKind`."""
    match_kinds: dict[str, MatchKind] = {}
    for name, match_kind in pairs:
        if match_kind is MatchKind.NAMED or name not in match_kinds:
            match_kinds[name] = match_kind
    return match_kinds
