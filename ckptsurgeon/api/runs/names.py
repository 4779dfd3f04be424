"""The steps in checkpoints' names, such as `checkpoint-500` and `epoch=3-step=400-val_loss=0.21.ckpt`."""

import os
import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

_METRIC = re.compile(r"(?<![0-9])[0-9]+(?:\.[0-9]+(?:e[-+]?[0-9]+)?|e-[0-9]+)")
_COUNTER = re.compile(r"(?<![a-z])(?P<word>[a-z]*)[-_=. ]?(?P<value>[0-9]{1,20})(?P<suffix>[km](?![a-z]))?")
_MULTIPLIERS = {None: 1, "k": 1000, "m": 1_000_000}  # by suffix, as in `step-900k` and `step-1M`
_STEP_WORDS = ("step", "steps", "iter", "iters", "iteration", "it", "update", "updates", "batch", "ba")
_EPOCH_WORDS = ("epoch", "epochs", "ep", "e")
_PARALLEL_WORDS = ("fold", "rank", "run", "seed", "shard", "trial", "v", "version")  # these do not count time
_FINAL_WORDS = ("final", "last", "latest")
_ALIAS_WORDS = (*_FINAL_WORDS, "best")


class NameCounter(NamedTuple):
    word: str  # the letters before the number, which may be empty
    value: int


class NamedSteps(NamedTuple):
    """The position in the run of each name."""

    sort_keys: Sequence[tuple[int, ...]]  # a single step, or an epoch and a step within that epoch
    unit: str = "step"


def parse_counters(name: str) -> list[NameCounter]:
    """Return the integers in `name`. A decimal fraction is a metric or a hyperparameter, and is ignored."""
    text = _METRIC.sub("/", name.lower())
    return [
        NameCounter(match["word"], int(match["value"]) * _MULTIPLIERS[match["suffix"]])
        for match in _COUNTER.finditer(text)
    ]


def has_word(name: str, words: Collection[str]) -> bool:
    return any(word in words for word in re.findall("[a-z]+", os.path.basename(name).lower()))


def is_alias(name: str) -> bool:
    """Whether `name` denotes a checkpoint that a run keeps replacing, such as `best.pt` or `last.ckpt`."""
    return has_word(name, _ALIAS_WORDS)


def is_final_alias(name: str) -> bool:
    return has_word(name, _FINAL_WORDS)


def parse_steps(names: Sequence[str]) -> NamedSteps | None:
    """Return the steps in `names`, or None if the names do not show which of their numbers is the step."""
    counters_by_name = [parse_counters(name) for name in names]
    steps = _select_counter(counters_by_name, _STEP_WORDS)
    epochs = _select_counter(counters_by_name, _EPOCH_WORDS)
    if steps and epochs:
        return _combine_epochs_and_steps(epochs, steps)
    if steps or epochs:
        return NamedSteps([(value,) for value in steps or epochs], "step" if steps else "epoch")
    return _select_unlabelled_counter(counters_by_name)


def _select_counter(counters_by_name: Sequence[Sequence[NameCounter]], words: Collection[str]) -> list[int]:
    """Return each name's last number that follows one of `words`. Empty unless all names have one and they vary."""
    values = []
    for counters in counters_by_name:
        matches = [counter.value for counter in counters if counter.word in words]
        if not matches:
            return []
        values.append(matches[-1])
    return values if len(set(values)) > 1 else []


def _combine_epochs_and_steps(epochs: Sequence[int], steps: Sequence[int]) -> NamedSteps | None:
    if have_same_order([epochs, steps]):
        return NamedSteps([(step,) for step in steps])
    restarts_each_epoch = len(set(epochs)) < len(epochs)
    return NamedSteps(list(zip(epochs, steps, strict=True))) if restarts_each_epoch else None


def _select_unlabelled_counter(counters_by_name: Sequence[Sequence[NameCounter]]) -> NamedSteps | None:
    """Return the number that varies. If several vary, they must all give the same order."""
    if len({tuple(counter.word for counter in counters) for counters in counters_by_name}) != 1:
        return None
    columns = [column for column in zip(*counters_by_name, strict=True) if len(set(column)) > 1]
    if not columns or any(column[0].word in _PARALLEL_WORDS for column in columns):
        return None
    value_columns = [[counter.value for counter in column] for column in columns]
    if not have_same_order(value_columns):
        return None
    return NamedSteps([(value,) for value in max(value_columns, key=lambda values: len(set(values)))])


def have_same_order(columns: Sequence[Sequence[int]]) -> bool:
    """Whether one permutation sorts all `columns`."""
    rows = sorted(zip(*columns, strict=True))
    return all(first <= second for column in zip(*rows, strict=True) for first, second in pairwise(column))
