"""Backtracking over the choices of a forward pass. A pass cannot be rewound, so it is repeated with other choices."""

import heapq
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

# A choice is final once this many later activations have matched.
_MAX_BACKTRACK_DEPTH = 8


class Choice(NamedTuple):
    rank: int  # 0 for the most likely option
    option_count: int
    depth: int  # the number of the source's activations that the pass had reproduced


class Chooser:
    """Makes the choices of one pass: first those of `ranks`, and then the most likely ones."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = ranks
        self.choices: list[Choice] = []
        self.depth = 0
        self._previous_indices: dict[Hashable, int] = {}

    def choose_option[Option](self, question: Hashable, options: Sequence[Option]) -> Option:
        """Return one of `options`, which are in order of likelihood.

        `question` is equal in every layer. Layers repeat, so the option that an earlier layer chose is tried first.
        """
        if len(options) == 1:
            return options[0]
        key = (question, len(options))
        previous_index = self._previous_indices.get(key, 0)
        indices = sorted(range(len(options)), key=lambda index: index != previous_index)
        rank = self.ranks[len(self.choices)] if len(self.choices) < len(self.ranks) else 0
        rank = min(rank, len(options) - 1)  # with a corrupted weight, a repeated pass may have fewer options
        self.choices.append(Choice(rank, len(options), self.depth))
        self._previous_indices[key] = indices[rank]
        return options[indices[rank]]


class ChoiceQueue:
    """The sequences of ranks that have not been tried: the deepest first, and among those the most likely."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, int, tuple[int, ...]]] = [(0, 0, 0, ())]
        self._counter = itertools.count(1)
        self._max_depth = 0

    def iter_ranks(self) -> Iterator[tuple[int, ...]]:
        """Yield the ranks for each next pass, until no choice is left to revise."""
        while self._heap:
            negative_depth, _, _, ranks = heapq.heappop(self._heap)
            if -negative_depth < self._max_depth - _MAX_BACKTRACK_DEPTH:
                return
            yield ranks

    def add_alternatives(self, failed: Chooser) -> None:
        """Add each sequence that differs from the `failed` pass in one of the choices that it made freely."""
        self._max_depth = max(self._max_depth, failed.depth)
        ranks = tuple(choice.rank for choice in failed.choices)
        for index, choice in enumerate(failed.choices[len(failed.ranks) :], len(failed.ranks)):
            for rank in range(1, choice.option_count):
                alternative = (*ranks[:index], rank)
                # The cost approximates a negative log-likelihood, so one rare choice can precede two common ones.
                cost = sum(map(int.bit_length, alternative))
                heapq.heappush(self._heap, (-choice.depth, cost, next(self._counter), alternative))
