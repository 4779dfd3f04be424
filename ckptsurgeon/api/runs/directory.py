"""Telling the checkpoints in a run's directory from its other files."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from ckptsurgeon.api.runs.names import has_word, is_alias, parse_counters
from ckptsurgeon.errors import SurgeryError, translate_os_errors
from ckptsurgeon.formats.huggingface.file_names import find_loadable_weights, is_training_file
from ckptsurgeon.names.segments import get_natural_sort_key

_CHECKPOINT_FILE = re.compile(r".*\.(safetensors|pth?|ckpt|bin|tar|pkl|nemo|distcp)([-.][0-9]+)?", re.IGNORECASE)
_SHARD = re.compile(r"-[0-9]+-of-[0-9]+\.")
_UNRELATED_WORDS = (
    *("tmp", "temp", "partial", "incomplete"),
    *("optimizer", "optim", "scheduler", "scaler", "rng"),
)
_SUBDIRECTORY = "checkpoints"  # where Lightning saves, beside its logs
_MAX_SEARCHED_DIRECTORIES = 16  # within one subdirectory, which may be a large data set


class RunFiles(NamedTuple):
    directory: str
    names: list[str]  # the run's checkpoints, with aliases such as `last.ckpt`
    other_names: list[str]  # checkpoints that do not belong to the run's series


def list_run_files(directory: str) -> RunFiles:
    """Return the checkpoints in `directory`, or in its subdirectory `checkpoints` if it has at most one itself."""
    with translate_os_errors(f"read {directory}"):
        all_names = sorted(os.listdir(directory), key=get_natural_sort_key)
    names = [name for name in all_names if _is_checkpoint(directory, name)]
    # Such a word may also be part of the run's name, as in `temp0.7-step100.pt`.
    names = [name for name in names if not has_word(name, _UNRELATED_WORDS)] or names
    if _SUBDIRECTORY in names and len(names) <= 2:
        return list_run_files(os.path.join(directory, _SUBDIRECTORY))
    series = _select_series(directory, names)
    if not series:
        is_one_model = find_loadable_weights(all_names) or "model_index.json" in all_names
        return RunFiles(directory, [] if is_one_model else names, [])
    run_names = [name for name in names if name in series or is_alias(name)]
    return RunFiles(directory, run_names, [name for name in names if name not in series and not is_alias(name)])


def _is_checkpoint(directory: str, name: str) -> bool:
    if name.startswith(".") or is_training_file(name) or _SHARD.search(name):
        return False
    path = os.path.join(directory, name)
    if not os.path.isdir(path):
        return _CHECKPOINT_FILE.fullmatch(name) is not None
    levels = islice(os.walk(path), _MAX_SEARCHED_DIRECTORIES)
    return any(_CHECKPOINT_FILE.fullmatch(file_name) for _, _, file_names in levels for file_name in file_names)


def _select_series(directory: str, names: Sequence[str]) -> set[str]:
    """Return the numbered `names` that begin with the same text. A numbered name without a peer is no series."""
    names_by_prefix = defaultdict(list)
    for name in names:
        if parse_counters(name) and not is_alias(name):
            names_by_prefix[re.split("[0-9]", name, maxsplit=1)[0]].append(name)
    prefixes = [prefix for prefix, series in names_by_prefix.items() if len(series) > 1]
    if len(prefixes) > 1:
        examples = [names_by_prefix[prefix][0] for prefix in prefixes]
        raise SurgeryError(
            f"{directory} contains {len(prefixes)} series of checkpoints, such as {examples[0]} and {examples[1]}.",
            f"Pass the checkpoints of one series, such as {os.path.join(directory, prefixes[0])}[0-9]*",
        )
    return set(names_by_prefix[prefixes[0]]) if prefixes else set()
