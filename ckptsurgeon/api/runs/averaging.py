"""The inputs of `average` and their weights, which `last` and `ema` derive from a run."""

from collections.abc import Sequence
from typing import Any

from ckptsurgeon.api.checkpoint_base import CheckpointBase
from ckptsurgeon.api.runs.sources import expand_run, find_run, get_source_path
from ckptsurgeon.api.sources import as_index, as_watched_index
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.run import Run
from ckptsurgeon.edits.merging.options import validate_run_options
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.storage.paths import is_same_path
from ckptsurgeon.text import format_count


def weigh_inputs(
    edited: CheckpointBase,
    others: Sequence[Any],
    method: str,
    weights: Sequence[float] | None,
    last: int | None,
    ema: float | None,
) -> tuple[list[Index], Sequence[float] | None]:
    """Return the inputs besides `edited`, and the weights of all inputs, starting with `edited`."""
    if last is None and ema is None:
        return list(map(as_watched_index, others)), weights
    validate_run_options(method, weights, last, ema)
    edited_path = get_source_path(edited)
    run = _find_averaged_run(edited, others)
    # A mean with the untrained weights would be useless.
    checkpoints = [checkpoint for checkpoint in run.checkpoints if not checkpoint.is_initial]
    if len(checkpoints) < (last or 2):
        raise SurgeryError(
            f"Cannot average {last or 2} checkpoints of {run.label}: it has "
            f"{format_count(len(checkpoints), 'trained checkpoint')}."
        )
    checkpoints = checkpoints[-last:] if last else checkpoints
    edited_weight = 0.0
    indexes = []
    other_weights = []
    for checkpoint, weight in zip(checkpoints, _compute_weights(len(checkpoints), ema), strict=True):
        index = checkpoint.open_index()
        if index is as_index(edited) or _is_same_file(checkpoint.path, edited_path):
            edited_weight = weight
        else:
            indexes.append(index)
            other_weights.append(weight)
    return indexes, [edited_weight, *other_weights]


def _find_averaged_run(edited: CheckpointBase, others: Sequence[Any]) -> Run:
    """Return the run that `others` are or, if they are single checkpoints, that they form together with `edited`."""
    edited_path = get_source_path(edited)
    if not others:  # a trainer's directory has the final model beside the checkpoints
        return find_run(edited_path or edited)
    run = expand_run(others[0]) if len(others) == 1 else None
    if run is not None:
        return run
    includes_edited = any(_is_same_file(get_source_path(other), edited_path) for other in others)
    return find_run(others if includes_edited else [edited, *others])


def _is_same_file(first: str | None, second: str | None) -> bool:
    return first is not None and second is not None and is_same_path(first, second)


def _compute_weights(count: int, ema: float | None) -> list[float]:
    """Return the weights of `count` checkpoints, oldest first, as in torch's `AveragedModel`."""
    if ema is None:
        return [1.0] * count
    return [ema ** (count - 1), *((1 - ema) * ema**age for age in reversed(range(count - 1)))]
