"""Finds the pairs of `infer_renames` that could equally be exchanged, since only a guess tells them apart."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from ckptsurgeon.names.segments import get_natural_sort_key
from ckptsurgeon.names.suggestions.name_similarity import split_words
from ckptsurgeon.tensors.lazy import Shape

_NUMBER = re.compile(r"[0-9]+")


class _Family(NamedTuple):
    """The words that a group of source names has in common, and those of their targets. Numbers are omitted."""

    source_words: frozenset[str]
    target_words: frozenset[str]


@dataclass
class PairValidator:
    """Tests each pair against the other pairs that have its shape, in a module of the same shapes.

    Within a family, such as `layers.#.norm#`, both sides must be numbered alike. Two families must differ by a word on
    both sides, as "query" and "key" do, or be defined in the same order. Equal numbers confirm nothing, since one model
    may count from 0 and the other from 1.
    """

    pairs: Mapping[str, str]  # without those of identical subtrees, which need no test
    source: Mapping[str, Shape]
    target: Mapping[str, Shape]
    has_definition_order: bool  # whether `source` and `target` are both ordered as their models define the tensors

    def find_unconfirmed_names(self) -> set[str]:
        """Return the source names of the pairs that fail the test."""
        unconfirmed_names = set(filter(self._is_unrelated_scalar, self.pairs))
        for names in self._group_names_by_shapes():
            unconfirmed_names.update(self._iter_exchangeable_names(names))
        return unconfirmed_names

    def _is_unrelated_scalar(self, name: str) -> bool:
        """A scalar's shape is no evidence, so a step count must not become a temperature by elimination."""
        source_words = _get_words(name.rpartition(".")[2])
        return not self.source[name] and source_words.isdisjoint(_get_words(self.pairs[name].rpartition(".")[2]))

    def _iter_exchangeable_names(self, names: Sequence[str]) -> Iterator[str]:
        families = defaultdict(list)
        for name in sorted(names, key=get_natural_sort_key):
            families[_Family(_get_words(name), _get_words(self.pairs[name]))].append(name)
        for family, members in families.items():
            targets = [self.pairs[name] for name in members]
            if members == targets:
                continue
            if not _have_same_numbering(members, targets):
                yield from members
            for other, other_members in families.items():
                is_distinct = other == family or _differ_by_word(family, other)
                if not is_distinct and not self._have_same_order(members + other_members):
                    yield from members

    def _group_names_by_shapes(self) -> Iterable[Sequence[str]]:
        """Group the source names by their own shape and their module's, without scalars."""
        names_by_module = defaultdict(list)
        for name in self.pairs:
            if self.source[name]:
                names_by_module[name.rpartition(".")[0]].append(name)
        groups: dict[Hashable, list[str]] = defaultdict(list)
        for names in names_by_module.values():
            module_shapes = tuple(sorted(self.source[name] for name in names))
            for name in names:
                groups[self.source[name], module_shapes].append(name)
        return groups.values()

    @cached_property
    def _indices(self) -> dict[str, tuple[int, int]]:
        """For each paired source name, its index in `source` and the index of its pair in `target`."""
        target_indices = {name: index for index, name in enumerate(self.target)}
        return {
            name: (index, target_indices[self.pairs[name]])
            for index, name in enumerate(self.source)
            if name in self.pairs
        }

    def _have_same_order(self, names: Collection[str]) -> bool:
        target_indices = [target_index for _, target_index in sorted(self._indices[name] for name in names)]
        return self.has_definition_order and target_indices == sorted(target_indices)


def _get_words(name: str) -> frozenset[str]:
    return frozenset(word for word in split_words(name) if not word.isdigit())


def _differ_by_word(first: _Family, second: _Family) -> bool:
    """Whether the paired names share more words than they would if the two families exchanged their targets."""
    paired_count = len(first.source_words & first.target_words) + len(second.source_words & second.target_words)
    exchanged_count = len(first.source_words & second.target_words) + len(second.source_words & first.target_words)
    return paired_count > exchanged_count


def _have_same_numbering(source_names: Sequence[str], target_names: Sequence[str]) -> bool:
    """Whether the targets of the sorted `source_names` ascend too, and their numbers nest in the same way.

    `layers.{0..5}.norm{1,2}` and `norm{1,2}.{0..5}` ascend together, but pairing them in that order is wrong.
    """
    if list(target_names) != sorted(target_names, key=get_natural_sort_key):
        return False
    source_kinds = _classify_numbers(source_names)
    target_kinds = _classify_numbers(target_names)
    if source_kinds != target_kinds and sorted(source_kinds) == sorted(target_kinds):
        return False
    levels = set(zip(_find_increment_levels(source_names), _find_increment_levels(target_names), strict=True))
    # One side may flatten levels of the other, but an inner level never corresponds to an outer one.
    target_levels = [target_level for _, target_level in sorted(levels)]
    return target_levels == sorted(target_levels)


def _classify_numbers(names: Sequence[str]) -> list[bool]:
    """For each number that varies in `names`, return whether it is a list index, as in `layers.0`, or a suffix."""
    kinds = [segment.isdigit() for segment in names[0].split(".") for _ in _NUMBER.findall(segment)]
    columns = zip(*map(_NUMBER.findall, names), strict=False)
    return [kind for kind, numbers in zip(kinds, columns, strict=False) if len(set(numbers)) > 1]


def _find_increment_levels(names: Sequence[str]) -> list[int]:
    """For each name after the first, return how many leading numbers it shares with its predecessor."""
    return [
        next((level for level, (old, new) in enumerate(zip(previous, current, strict=False)) if old != new), 0)
        for previous, current in pairwise(map(_NUMBER.findall, names))
    ]
