"""The merges of a BPE model, and the intermediate tokens through which they produce a token."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

type Merge = tuple[str, str]


class MergeTable:
    """The merges of a BPE model.

    Args:
        merges: The pairs of tokens, in order of priority.
        subword_prefix: Marks each token that does not start a word.
        word_suffix: Marks each token that ends a word.
    """

    def __init__(self, merges: Sequence[Merge], subword_prefix: str = "", word_suffix: str = "") -> None:
        self._subword_prefix = subword_prefix
        self._word_suffix = word_suffix
        self._ranks = {merge: rank for rank, merge in enumerate(merges)}
        self._merges_by_result: dict[str, list[Merge]] = defaultdict(list)
        for merge in merges:
            self._merges_by_result[join_merge(merge, subword_prefix)].append(merge)

    def find_ancestors(self, tokens: Iterable[str]) -> set[str]:
        """Return the tokens that the model merges, recursively, to produce `tokens`."""
        ancestors: set[str] = set()
        pending = list(tokens)
        while pending:
            new_parents = set(self._find_parents(pending.pop())) - ancestors
            ancestors |= new_parents
            pending += new_parents
        return ancestors

    def _find_parents(self, token: str) -> Sequence[str]:
        """Return the two tokens of the merge that produces `token`, or none if no merge does.

        A converted SentencePiece or tiktoken model lists every split of a token, but only one of them ever applies.
        It does not depend on the surrounding text, so it is found by encoding the token alone.
        """
        merges = self._merges_by_result.get(token, ())
        if len(merges) < 2:
            return merges[0] if merges else ()
        symbols = self._split_into_characters(token)
        while len(symbols) > 2:
            candidates = [
                (self._ranks[pair], index) for index, pair in enumerate(pairwise(symbols)) if pair in self._ranks
            ]
            if not candidates:
                return ()
            _, index = min(candidates)
            symbols[index : index + 2] = [join_merge((symbols[index], symbols[index + 1]), self._subword_prefix)]
        return symbols

    def _split_into_characters(self, token: str) -> list[str]:
        """Return the symbols from which the merges of `token` start, with their prefixes and suffix."""
        text = token.removeprefix(self._subword_prefix)
        characters = text.removesuffix(self._word_suffix)
        symbols = [self._subword_prefix + character for character in characters]
        if symbols and text == token:
            symbols[0] = characters[0]
        if symbols and characters != text:
            symbols[-1] += self._word_suffix
        return symbols


def join_merge(merge: Merge, subword_prefix: str) -> str:
    """Return the token that `merge` produces."""
    return merge[0] + merge[1][len(subword_prefix) :]
