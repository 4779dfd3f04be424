"""Finds the prefix replacements that make one set of names match another."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.names.segments import is_number

_MAX_CANDIDATES = 12
_BASE_VOTE_BUDGET = 10_000
_VOTE_BUDGET_PER_NAME = 4


class PrefixSwap(NamedTuple):
    """Replace the prefix `source` by the prefix `target`. Each is empty, or ends with a dot."""

    source: str = ""
    target: str = ""

    def to_source_name(self, name: str) -> str | None:
        """Return the source name to look up for the destination name `name`.

        A name outside `target` is unchanged. If it is below `source`, whose tensors the swap uses, the result is None.
        """
        if name.startswith(self.target):
            return self.source + name[len(self.target) :]
        return None if self.source and name.startswith(self.source) else name


@pause_gc()
def find_likely_swaps(
    source_names: Collection[str], target_names: Collection[str], preferred_names: Collection[str]
) -> list[PrefixSwap]:
    """Return the swaps that would match the most names, best first. Matches of `preferred_names` rank equal swaps.

    Each pair of a source name and a target name with a common suffix votes for swapping their prefixes. Rare suffixes
    vote first, and voting stops at a budget that is linear in the number of names. A suffix as common as `weight`
    pairs almost all names, and so carries no information.
    """
    votes: Counter[tuple[str, str]] = Counter()
    preferred_votes: Counter[tuple[str, str]] = Counter()
    budget = _BASE_VOTE_BUDGET + _VOTE_BUDGET_PER_NAME * (len(source_names) + len(target_names))
    for suffix, (source_prefixes, target_prefixes) in _group_prefixes_by_suffix(source_names, target_names):
        budget -= len(source_prefixes) * len(target_prefixes)
        if budget < 0:
            break
        pairs = [
            (old, new) for old in source_prefixes for new in target_prefixes if _is_evidence_for_swap(old, new, suffix)
        ]
        votes.update(pairs)
        preferred_votes.update((old, new) for old, new in pairs if new + suffix in preferred_names)
    ranked = sorted(votes, key=lambda pair: (-votes[pair], -preferred_votes[pair], len(pair[0]) + len(pair[1])))
    return [PrefixSwap(*pair) for pair in ranked[:_MAX_CANDIDATES] if 2 * votes[pair] >= votes[ranked[0]]]


def _group_prefixes_by_suffix(
    source_names: Iterable[str], target_names: Iterable[str]
) -> list[tuple[str, tuple[list[str], list[str]]]]:
    """Return each suffix of a source name with its source and target prefixes, in ascending order of pair count."""
    groups: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for prefix, suffix in _iter_prefix_suffix_pairs(source_names):
        groups[suffix][0].append(prefix)
    for prefix, suffix in _iter_prefix_suffix_pairs(target_names):
        if suffix in groups:
            groups[suffix][1].append(prefix)
    return sorted(groups.items(), key=lambda item: len(item[1][0]) * len(item[1][1]))


def _iter_prefix_suffix_pairs(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each split of each name into a prefix and a suffix, including the split with the empty prefix."""
    for name in names:
        split_index = 0
        while True:
            yield name[:split_index], name[split_index:]
            split_index = name.find(".", split_index) + 1
            if not split_index:
                break


def _is_evidence_for_swap(old_prefix: str, new_prefix: str, suffix: str) -> bool:
    """Whether two names with a common `suffix` count as a vote for replacing `old_prefix` by `new_prefix`.

    They do not for `fc.` and `head.` with the suffix `weight`, or for `layers.3.` and `layers.0.`. Such swaps would
    match tensors by shape or by index alone.
    """
    if not old_prefix or not new_prefix:
        return old_prefix != new_prefix
    old_segment = old_prefix[:-1].rpartition(".")[2]
    new_segment = new_prefix[:-1].rpartition(".")[2]
    if old_segment == new_segment:  # the swap without this shared segment matches the same names, and more
        return False
    return "." in suffix and not (is_number(old_segment) and is_number(new_segment))
