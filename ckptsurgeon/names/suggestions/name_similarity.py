"""Scores the similarity of names by their words, and pairs the names whose best match is unambiguous."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
# Llama's `post_attention_layernorm` precedes the MLP, so it must not resemble another model's `attention_norm`.
_POST_ATTENTION = re.compile(r"post_att(?:ention|n)")
_POST_ATTENTION_WORD = "postattn"
_MIN_SCORE_MARGIN = 0.04
_COMPARED_RUNNER_UP_COUNT = 3
_SUBSTRING_SCORE = 0.6
_MAX_COMPARISONS = 10_000
_SYNONYM_GROUPS = (
    ("query", "q", "wq"),
    ("key", "k", "wk"),
    ("value", "v", "wv"),
    ("output", "out", "o", "wo"),
    ("attention", "attn", "att"),
    ("norm", "ln", "bn", "layernorm", "normalization", "batchnorm"),
    ("mlp", "ffn", "ff", "feedforward", "intermediate"),
    ("linear", "dense", "fc", "lin", "proj", "projection"),
    ("conv", "convolution"),
    ("embed", "embedding", "embeddings", "emb"),
    ("position", "pos", "positions"),
    ("layer", "layers", "block", "blocks", "h"),
    ("weight", "gamma"),
    ("bias", "beta"),
    ("head", "classifier"),
    ("shortcut", "downsample"),
    ("word", "token", "tokens", "tok"),
)
_CANONICAL_WORDS = {word: group[0] for group in _SYNONYM_GROUPS for word in group}


def pair_similar_names(source_names: Sequence[str], target_names: Sequence[str]) -> dict[str, str]:
    """Map source names to target names. Ambiguous names are omitted.

    Equal names are paired first. Then, in rounds, two names are paired if each is the other's unambiguous best match.
    If exactly one name remains on each side, those two are paired as well.
    """
    target_set = set(target_names)
    pairs = {name: name for name in source_names if name in target_set}
    sources = [name for name in source_names if name not in pairs]
    targets = [name for name in target_names if name not in pairs]
    if len(sources) * len(targets) > _MAX_COMPARISONS:
        return pairs
    return pairs | _pair_names_in_rounds(sources, targets)


def _pair_names_in_rounds(sources: Sequence[str], targets: Sequence[str]) -> dict[str, str]:
    scores = {(source, target): _compute_name_similarity(source, target) for source in sources for target in targets}
    pairs: dict[str, str] = {}
    while sources and targets:
        if len(sources) == len(targets) == 1:
            pairs[sources[0]] = targets[0]
            break
        new_pairs = _find_mutual_best_matches(sources, targets, scores)
        if not new_pairs:
            break
        pairs.update(new_pairs)
        sources = [name for name in sources if name not in new_pairs]
        targets = [name for name in targets if name not in new_pairs.values()]
    return pairs


def _find_mutual_best_matches(
    sources: Sequence[str], targets: Sequence[str], scores: Mapping[tuple[str, str], float]
) -> dict[str, str]:
    pairs = {}
    for source in sources:
        target = _find_best_match(source, {name: scores[source, name] for name in targets})
        if target is not None and _find_best_match(target, {name: scores[name, target] for name in sources}) == source:
            pairs[source] = target
    return pairs


def _find_best_match(name: str, scores: Mapping[str, float]) -> str | None:
    """Return the candidate in `scores` that is most similar to `name`, or None if that is ambiguous.

    The best candidate must exceed each runner-up by `_MIN_SCORE_MARGIN`, and also match some word of `name` better. A
    higher score is not sufficient, because a candidate can score higher just by having fewer words.
    """
    best, *runners_up = sorted(scores, key=scores.__getitem__, reverse=True)
    if scores[best] <= 0:
        return None
    for runner_up in runners_up[:_COMPARED_RUNNER_UP_COUNT]:
        has_better_word = any(
            _score_word(word, split_words(best)) > _score_word(word, split_words(runner_up))
            for word in split_words(name)
        )
        if not has_better_word or scores[best] - scores[runner_up] < _MIN_SCORE_MARGIN:
            return None
    return best


def _compute_name_similarity(first: str, second: str) -> float:
    """Return the similarity of the words of two names, from 0 to 1. Identical names score 2."""
    if first == second:
        return 2.0
    first_words = split_words(first)
    second_words = split_words(second)
    if not first_words or not second_words:
        return 0.0
    total = sum(_score_word(word, second_words) for word in first_words)
    total += sum(_score_word(word, first_words) for word in second_words)
    return total / (len(first_words) + len(second_words))


def _score_word(word: str, candidates: Sequence[str]) -> float:
    """Return 1 if `word` is in `candidates`, `_SUBSTRING_SCORE` for a substring match with one, or else 0."""
    if word in candidates:
        return 1.0
    for candidate in candidates:
        shorter, longer = sorted((word, candidate), key=len)
        if len(shorter) > 2 and not shorter.isdigit() and shorter in longer:
            return _SUBSTRING_SCORE
    return 0.0


@lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    """Return the distinct words of `name` in lower case, each replaced by its canonical synonym."""
    words = [word.lower() for word in _WORD.findall(_POST_ATTENTION.sub(_POST_ATTENTION_WORD, name))]
    return tuple(dict.fromkeys(_CANONICAL_WORDS.get(word, word) for word in words))
