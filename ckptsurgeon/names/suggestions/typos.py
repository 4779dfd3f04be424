"""Finds the existing names that are most similar to a mistyped name."""

import difflib
import heapq
from collections.abc import Collection

from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.text import truncate_middle

_MAX_COMPARED_LENGTH = 200
_MAX_DISPLAYED_LENGTH = 160
_SHORTLIST_SIZE = 200


def find_similar_names(query: str, candidates: Collection[str], max_count: int = 3) -> list[str]:
    """Return the `candidates` most similar to `query`. Shared bigrams select a shortlist, since `difflib` is slow."""
    query = _normalize_name(query)
    query_bigrams = _get_bigrams(query)

    def compute_bigram_score(candidate: str) -> float:
        bigrams = _get_bigrams(_normalize_name(candidate))
        return len(query_bigrams & bigrams) / (len(query_bigrams | bigrams) or 1)

    def compute_sequence_score(candidate: str) -> float:
        candidate = _normalize_name(candidate)
        suffix_bonus = 1 if candidate.endswith("." + query) else 0
        return difflib.SequenceMatcher(None, query, candidate).ratio() + suffix_bonus

    shortlist = heapq.nlargest(_SHORTLIST_SIZE, candidates, key=compute_bigram_score)
    return heapq.nlargest(max_count, shortlist, key=compute_sequence_score)


def suggest_similar_names(query: str, candidates: Collection[str]) -> str:
    """Return a "Did you mean ...?" sentence for an error message, or "" if there are no `candidates`."""
    names = [
        truncate_middle(escape_control_characters(name), _MAX_DISPLAYED_LENGTH)
        for name in find_similar_names(query, candidates)
    ]
    return f"Did you mean {' or '.join(names)}?" if names else ""


def _normalize_name(name: str) -> str:
    return name[-_MAX_COMPARED_LENGTH:].lower()


def _get_bigrams(text: str) -> set[str]:
    return {text[start : start + 2] for start in range(len(text) - 1)}
