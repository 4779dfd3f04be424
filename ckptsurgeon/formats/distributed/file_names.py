"""Recognising distributed checkpoints by their file names, without importing their readers."""

import re
from collections import defaultdict
from collections.abc import Collection

from ckptsurgeon.formats.dcp.file_names import DCP_FILE
from ckptsurgeon.formats.huggingface.file_names import has_weights_files

# accelerate and Trainer save the model and the optimizer in separate subdirectories. Other trainers do so too, with
# the shorter names.
_DCP_SUBDIRECTORY = re.compile(r"pytorch_model_fsdp_[0-9]+|model|optim(?:izer)?(?:_[0-9]+)?")
_NESTED_DCP_FILE = re.compile(rf"((?:{_DCP_SUBDIRECTORY.pattern})/)(?:{DCP_FILE.pattern})")
_MODEL_FILE = re.compile(r"[^/]*(model|weight|checkpoint|ckpt|state_dict|best|last)[^/]*\.(bin|pth?)|[^/]*\.ckpt")
_TRAINING_STATE = re.compile(r"optim|extra_state|rng|random|sched|sampler|dataloader")
_ZERO_FILE = re.compile(r"([^/]+/)?(?:bf16_)?zero_pp_rank_[0-9]+_mp_rank_[0-9]+_(?:optim|model)_states\.pt")
_RANK_FILE = re.compile(
    r"(?P<prefix>[^/]*?)[-_.]?(?:rank|shard)[-_]?(?P<rank>[0-9]{1,9})(?P<suffix>[^/]*?)\.(?:pt|pth|bin|ckpt)"
)

type RankGroups = dict[str, dict[int, str]]
"""Files whose names differ only in the rank: by the common part of their names, and then by rank."""


def is_dcp_subdirectory(name: str) -> bool:
    return _DCP_SUBDIRECTORY.fullmatch(name) is not None


def find_dcp_directories(names: Collection[str]) -> list[str]:
    """Return the directories of the DCP checkpoints among `names`: "" for the top level, or each "subdirectory/"."""
    if any(map(DCP_FILE.fullmatch, names)):
        return [""]
    directories = {match[1] for match in map(_NESTED_DCP_FILE.fullmatch, names) if match}
    if all(name.startswith("optim") for name in directories) or has_consolidated_weights(names):
        return []
    return sorted(directories, key=lambda name: (name.startswith("optim"), name))


def has_consolidated_weights(names: Collection[str]) -> bool:
    """Whether `names` include unsharded weights, which take precedence over the files of the ranks."""
    other_names = (name for name in names if not _RANK_FILE.fullmatch(name))
    return has_weights_files(names) or any(map(_MODEL_FILE.fullmatch, other_names))


def find_zero_steps(names: Collection[str]) -> list[str]:
    """Return the directories with ZeRO files among `names`: "" for the top level, or each "subdirectory/"."""
    directories = {match[1] or "" for match in map(_ZERO_FILE.fullmatch, names) if match}
    if "" not in directories and has_consolidated_weights(names):
        return []
    return sorted(directories, key=lambda name: (len(name), name))


def group_rank_files(names: Collection[str]) -> RankGroups:
    groups: RankGroups = defaultdict(dict)
    matches = [match for match in map(_RANK_FILE.fullmatch, names) if match and "mp_rank" not in match[0]]
    for match in sorted(matches, key=lambda match: int(match["rank"])):
        stem = re.sub(r"\W+", "_", match["prefix"] + match["suffix"]).strip("_") or "model"
        groups[stem][int(match["rank"])] = match[0]
    return groups


def group_model_rank_files(names: Collection[str]) -> RankGroups:
    """Return the groups of `group_rank_files` that are not training state."""
    return {stem: files for stem, files in group_rank_files(names).items() if not _TRAINING_STATE.search(stem)}
