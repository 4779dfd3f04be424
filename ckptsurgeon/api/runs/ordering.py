"""Sorting checkpoints by the steps in their names, or by the steps that they record."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from ckptsurgeon.api.runs.names import have_same_order, is_alias, parse_steps
from ckptsurgeon.contents.run import RunCheckpoint
from ckptsurgeon.errors import SurgeryError

# The keys under which trainers record their progress, from the most precise to the least
COUNTER_KEYS = ("global_step", "step", "steps", "iteration", "iter", "iter_num", "epoch")


class Candidate(NamedTuple):
    name: str  # the part of its path that differs between the candidates, or a snapshot's name
    checkpoint: RunCheckpoint
    read_counters: Callable[[], Mapping[str, int]]  # returns the `COUNTER_KEYS` that the checkpoint records
    is_snapshot: bool = False  # snapshots are listed in the order taken, which decides between equal steps


class StepOrder(NamedTuple):
    checkpoints: list[RunCheckpoint]
    unit: str = "step"
    duplicates: Sequence[Candidate] = ()  # aliases with the step of another checkpoint
    unordered: Sequence[Candidate] = ()  # aliases whose step is unknown


type _SortKey = tuple[int, ...]


def order_by_names(candidates: Sequence[Candidate]) -> StepOrder | None:
    """Sort by the steps in the names, or return None. An alias without a step in its name may record one."""
    named_steps = parse_steps([candidate.name for candidate in candidates])
    if named_steps is not None:
        return _sort_candidates(list(zip(named_steps.sort_keys, candidates, strict=True)), named_steps.unit)
    numbered = [candidate for candidate in candidates if not is_alias(candidate.name)]
    named_steps = parse_steps([candidate.name for candidate in numbered])
    if named_steps is None:
        return None
    keyed_candidates = list(zip(named_steps.sort_keys, numbered, strict=True))
    newest_key, newest = max(keyed_candidates, key=lambda pair: pair[0])
    unordered = []
    for alias in (candidate for candidate in candidates if is_alias(candidate.name)):
        sort_key = _locate_alias(alias, newest, newest_key)
        if sort_key is None:
            unordered.append(alias)
        else:
            keyed_candidates.append((sort_key, alias))
    return _sort_candidates(keyed_candidates, named_steps.unit)._replace(unordered=unordered)


def _locate_alias(alias: Candidate, newest: Candidate, newest_key: _SortKey) -> _SortKey | None:
    """Return the sort key of `alias`, from the recorded counter that agrees with the name of `newest`."""
    counters = alias.read_counters()
    reference = newest.read_counters() if counters else {}
    shared_keys = [key for key in COUNTER_KEYS if key in counters and key in reference]
    if shared_keys and counters[shared_keys[0]] == reference[shared_keys[0]]:
        return newest_key
    for key in shared_keys if len(newest_key) == 1 else ():
        offset = newest_key[0] - reference[key]
        if abs(offset) <= 1:  # a name may count from 1, and the checkpoint from 0
            return (counters[key] + offset,)
    return None


def order_by_counters(candidates: Sequence[Candidate]) -> StepOrder | None:
    """Sort by a counter that all `candidates` record. Return None if there is none, or their epochs contradict it."""
    keys = list(COUNTER_KEYS)
    counters_by_candidate = []
    for candidate in candidates:
        counters = candidate.read_counters()
        counters_by_candidate.append(counters)
        keys = [key for key in keys if key in counters]
        if not keys:
            return None
    columns = {key: [counters[key] for counters in counters_by_candidate] for key in keys}
    steps = columns[keys[0]]
    may_restart_each_epoch = keys[0] != "global_step" and "epoch" in columns
    if may_restart_each_epoch and not have_same_order([steps, columns["epoch"]]):
        return None
    sort_keys = [(step,) for step in steps]
    return _sort_candidates(list(zip(sort_keys, candidates, strict=True)), "epoch" if keys == ["epoch"] else "step")


def _sort_candidates(keyed_candidates: Sequence[tuple[_SortKey, Candidate]], unit: str) -> StepOrder:
    """Sort by key. An alias with the key of another candidate is omitted. Only snapshots may share a key."""
    ordered = sorted(keyed_candidates, key=lambda pair: (pair[0], is_alias(pair[1].name)))
    retained = ordered[:1]
    duplicates = []
    for (previous_key, previous), (sort_key, candidate) in pairwise(ordered):
        if sort_key != previous_key:
            retained.append((sort_key, candidate))
        elif is_alias(candidate.name):
            duplicates.append(candidate)
        elif candidate.is_snapshot:
            retained.append((sort_key, candidate))
        else:
            raise SurgeryError(
                f"The order of {previous.checkpoint.label} and {candidate.checkpoint.label} is ambiguous: "
                f"both are at {unit} {sort_key[-1]}.",
                "Pass a list of checkpoints that includes only one of them.",
            )
    checkpoints = [
        candidate.checkpoint._replace(step=sort_key[0] if len(sort_key) == 1 else None)
        for sort_key, candidate in retained
    ]
    return StepOrder(checkpoints, unit, duplicates)
