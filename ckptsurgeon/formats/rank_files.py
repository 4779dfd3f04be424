"""Finding and validating the files of a directory that has one file for each rank."""

import re
from collections.abc import Iterable, Mapping

from ckptsurgeon.errors import SurgeryError, escape_control_characters


def find_rank_files(names: Iterable[str], pattern: re.Pattern[str]) -> dict[int, str]:
    """Return the `names` that match `pattern`, keyed and sorted by the number in its group `rank`."""
    matches = filter(None, map(pattern.fullmatch, names))
    return dict(sorted((int(match["rank"]), match[0]) for match in matches))


def validate_ranks(names_by_rank: Mapping[int, str], world_size: int, label: str) -> list[str]:
    """Return the file names in `names_by_rank`. Raise unless its ranks are exactly `range(world_size)`."""
    for rank, name in names_by_rank.items():
        if rank >= world_size:
            raise SurgeryError(
                f"{label} was saved by {world_size:,} ranks, but also contains {escape_control_characters(name)}.",
                "That file belongs to another run. Remove it and the files of all higher ranks from the directory.",
            )
    names = list(names_by_rank.values())
    if len(names) < world_size:
        first_missing_rank = next(rank for rank in range(world_size) if rank not in names_by_rank)
        raise build_missing_rank_error(
            label, first_missing_rank, world_size - len(names) - 1, names[0] if names else ""
        )
    return names


def build_missing_rank_error(label: str, rank: int, other_count: int, existing_name: str) -> SurgeryError:
    """Return the error for the directory `label`, which is missing the file of `rank`.

    `other_count` is the number of additional missing ranks. `existing_name` is another rank's file, or empty.
    """
    other_ranks = f", and the files of {other_count:,} more" if other_count else ""
    location = f" that contains {escape_control_characters(existing_name)}" if existing_name else ""
    return SurgeryError(
        f"{label} is missing the file of rank {rank}{other_ranks}.",
        f"Copy the files of all ranks into the directory{location}. Each machine may have saved only its local ranks.",
    )
