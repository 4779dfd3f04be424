"""Searches for the prefix swap under which the most destination names match source names."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ckptsurgeon.names.conventions import canonicalize_name
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.prefix_swaps import PrefixSwap, find_likely_swaps
from ckptsurgeon.names.selectors import Names
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.text import format_count


class SourceTensor(Protocol):
    @property
    def data(self) -> LazyTensor: ...

    @property
    def identity(self) -> object:
        """An object that is identical for all names of a tie."""


class SourceIndex(Protocol):
    """The part of an `Index` that matching reads."""

    @property
    def label(self) -> str: ...

    @property
    def names(self) -> Names: ...

    @property
    def tensors(self) -> Mapping[str, SourceTensor]: ...


@dataclass
class MatchAttempt:
    """The matches under one prefix swap."""

    swap: PrefixSwap
    matches: dict[str, list[str]]  # destination name -> source names; several only if they have the same alias
    exact_names: set[str]  # the destination names that matched without an alias
    swapped_names: list[str]  # the destination names that matched through the swap

    def get_used_source_names(self) -> set[str]:
        return {source_name for source_names in self.matches.values() for source_name in source_names}


@dataclass
class PrefixMatcher:
    """Chooses a prefix swap. All source names are those after `rename`."""

    source: SourceIndex
    destination: Destination
    selected: Collection[str]
    original_names: Mapping[str, str]  # source name after `rename` -> its original name
    renamed_names: Collection[str]  # the names that `rename` produced

    @cached_property
    def destination_aliases(self) -> Mapping[str, Sequence[str]]:
        """For each destination name, that name followed by its aliases."""
        return self.destination.find_aliases(self.original_names)

    @cached_property
    def pinned_names(self) -> set[str]:
        """The destination names that a rename rule produced exactly. They match unchanged under every swap."""
        return {name for name in self.renamed_names if name in self.destination_aliases and name in self.original_names}

    @cached_property
    def source_names_by_alias(self) -> Mapping[str, list[str]]:
        names_by_alias = defaultdict(list)
        for name in self.original_names:
            alias = canonicalize_name(name)
            if alias != name:
                names_by_alias[alias].append(name)
        return dict(names_by_alias)

    def try_swap(self, swap: PrefixSwap) -> MatchAttempt:
        """Look up each destination name in the source under `swap`, first exactly and then by its aliases."""
        matches = self._find_exact_matches(swap)
        exact_names = set(matches)
        matches |= self._find_alias_matches(swap, matches)
        swapped_names = [name for name in matches if name.startswith(swap.target) and name not in self.pinned_names]
        return MatchAttempt(swap, matches, exact_names, swapped_names)

    def _find_exact_matches(self, swap: PrefixSwap) -> dict[str, list[str]]:
        matches = {name: [name] for name in self.pinned_names}
        for name in self.destination_aliases:
            if name not in matches:
                source_name = swap.to_source_name(name)
                if source_name and source_name in self.original_names and source_name not in self.pinned_names:
                    matches[name] = [source_name]
        return matches

    def _find_alias_matches(self, swap: PrefixSwap, exact_matches: Mapping[str, list[str]]) -> dict[str, list[str]]:
        used_names = {source_names[0] for source_names in exact_matches.values()}
        matches = {}
        for name, aliases in self.destination_aliases.items():
            if name in exact_matches:
                continue
            for alias in filter(None, map(swap.to_source_name, aliases)):
                candidates = [alias] if alias in self.original_names else self.source_names_by_alias.get(alias, ())
                unused_candidates = [candidate for candidate in candidates if candidate not in used_names]
                if unused_candidates:
                    matches[name] = unused_candidates
                    break
        return matches

    def find_best_attempt(self) -> tuple[MatchAttempt, PrefixSwap | None]:
        """Try the likely swaps and no swap.

        Returns:
            The best attempt, and a swap with the same score that matches different tensors, if there is one.
        """
        baseline = self.try_swap(PrefixSwap())
        if len(baseline.exact_names) in (len(self.destination_aliases), len(self.original_names)):
            return baseline, None
        attempts = []
        for swap in self._find_candidate_swaps():
            attempt = self.try_swap(swap)
            # Replacing one non-empty prefix by another must match more names than the baseline does.
            # Otherwise `aux.` would be loaded into `head.` just because both contain `0.weight`.
            if not (swap.source and swap.target) or len(attempt.swapped_names) > len(baseline.matches):
                attempts.append(attempt)
        best = max([baseline, *attempts], key=self._score_attempt)
        if best is baseline:
            return baseline, None
        best_score = self._score_attempt(best)
        for other in attempts:
            if self._score_attempt(other) == best_score and not self.has_same_tensors(best, other, best.swapped_names):
                return best, other.swap
        return best, None

    def _find_candidate_swaps(self) -> list[PrefixSwap]:
        names_and_aliases = [*self.original_names, *self.source_names_by_alias]
        source_names = [name for name in names_and_aliases if name not in self.pinned_names]
        destination_names = dict.fromkeys(alias for aliases in self.destination_aliases.values() for alias in aliases)
        return find_likely_swaps(source_names, destination_names, self.selected)

    def _score_attempt(self, attempt: MatchAttempt) -> tuple[int, int, int, int]:
        """Return a sort key. The user's renames and selection only decide between otherwise equal attempts."""
        names = attempt.swapped_names
        exact_count = sum(name in attempt.exact_names for name in names)
        renamed_count = sum(attempt.matches[name][0] in self.renamed_names for name in names)
        selected_count = sum(name in self.selected for name in names) if attempt.swap.target else len(self.selected)
        return len(names), exact_count, renamed_count, selected_count

    def get_source_tensor(self, attempt: MatchAttempt, name: str) -> SourceTensor:
        return self.source.tensors[self.original_names[attempt.matches[name][0]]]

    def has_same_tensors(self, first: MatchAttempt, second: MatchAttempt, names: Iterable[str]) -> bool:
        """Whether both attempts match each of `names` to the same source tensor."""
        return all(
            name in second.matches
            and self.get_source_tensor(first, name).identity is self.get_source_tensor(second, name).identity
            for name in names
        )

    def describe_attempt(self, attempt: MatchAttempt) -> list[str]:
        """Return the report's notes on the prefix swap and on the names that matched by an alias."""
        notes = []
        if attempt.swap.source:
            action = f'replaced by "{attempt.swap.target}"' if attempt.swap.target else "removed"
            notes.append(f"""the source's prefix "{attempt.swap.source}" is {action}""")
        elif attempt.swap.target:
            notes.append(f'the prefix "{attempt.swap.target}" is added')
        aliased_names = [name for name in attempt.matches if name in self.selected and name not in attempt.exact_names]
        if aliased_names:
            source_name = self.original_names[attempt.matches[aliased_names[0]][0]]
            example = f"{source_name} for {aliased_names[0]}"
            notes.append(f"{format_count(len(aliased_names), 'name')} matched by an alias, such as {example}")
        return notes
