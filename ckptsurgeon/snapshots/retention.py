"""Validating snapshot names, and selecting the snapshots that `delete` removes."""

import math
import numbers
import reprlib
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from ckptsurgeon.errors import NameNotFoundError, SurgeryError, format_option
from ckptsurgeon.formats.snapshot.manifests import CorruptManifestError, escape_snapshot_name
from ckptsurgeon.names.suggestions.typos import suggest_similar_names

INITIAL_SNAPSHOT_NAME = "init"
_MAX_ESCAPED_NAME_LENGTH = 200  # with the manifest's suffix, it must be a valid file name

type _MetadataGetter = Callable[[str], Mapping[str, Any]]


class InitialSnapshotExistsError(SurgeryError):
    """Raised for an attempt to replace the snapshot "init"."""


def validate_snapshot_name(name: str, existing_names: Container[str]) -> None:
    if not isinstance(name, str) or not 0 < len(escape_snapshot_name(name)) <= _MAX_ESCAPED_NAME_LENGTH:
        raise SurgeryError(
            f"{name!r} is not a valid snapshot name: expected a string of 1 to {_MAX_ESCAPED_NAME_LENGTH} characters "
            "after percent-encoding.",
            'Use a short name, such as "epoch-3".',
        )
    if name == INITIAL_SNAPSHOT_NAME and name in existing_names:
        raise InitialSnapshotExistsError(
            f'The snapshot "{INITIAL_SNAPSHOT_NAME}" already exists, and it is never replaced.', "Choose another name."
        )


def build_missing_snapshot_error(name: object, existing_names: Sequence[str], backend_label: str) -> SurgeryError:
    hint = suggest_similar_names(str(name), existing_names) or "Take a snapshot first."
    return NameNotFoundError(f"There is no snapshot {name!r} in {backend_label}.", hint)


@dataclass(frozen=True)
class DeletionRequest:
    """The arguments of a `delete`.

    Attributes:
        pattern: An existing name, or a shell-style pattern. A wildcard never matches "init", and may match nothing, as
            at the start of a run.
        keep: The number of matches to retain.
        by: The metadata key whose lowest values are retained, or its highest with a leading `-`. None retains the
            newest matches.
        is_literal: Whether `pattern` is a name even if it contains wildcard characters.
    """

    pattern: str
    keep: int = 0
    by: str | None = None
    is_literal: bool = False

    def select_names(self, names: Sequence[str], get_metadata: _MetadataGetter, backend_label: str) -> list[str]:
        """Return the `names` to delete. Both lists are ordered oldest first."""
        self._validate_arguments()
        matches = self._find_matches(names, backend_label)
        if self.by is None:
            return matches[: max(0, len(matches) - self.keep)]
        scores = _read_scores(matches, self.by, get_metadata)
        ranking = sorted(scores, key=lambda name: _get_rank_key(scores[name]))  # stable, so the older wins a tie
        retained_names = set(ranking[: self.keep])
        return [name for name in scores if name not in retained_names]

    def _validate_arguments(self) -> None:
        if not isinstance(self.keep, numbers.Integral) or self.keep < 0:
            raise SurgeryError(
                f"keep, the number of snapshots to retain, must be 0 or more and an integer, not {self.keep!r}."
            )
        if self.by is None:
            return
        if not isinstance(self.by, str):
            raise SurgeryError(f'by must be a metadata key, such as "loss" or "-accuracy", not {self.by!r}.')
        if self.keep == 0:
            raise SurgeryError(
                f"{format_option('by', self.by)} ranks the snapshots to retain, but keep is 0, which retains none.",
                "Set keep to 1 or more.",
            )

    def _find_matches(self, names: Sequence[str], backend_label: str) -> list[str]:
        if self.pattern in names:
            return [self.pattern]
        has_wildcard = isinstance(self.pattern, str) and not set("*?[").isdisjoint(self.pattern)
        if self.is_literal or not has_wildcard:
            raise build_missing_snapshot_error(self.pattern, names, backend_label)
        return [name for name in names if name != INITIAL_SNAPSHOT_NAME and fnmatchcase(name, self.pattern)]


def _get_rank_key(score: float) -> tuple[bool, float]:
    """Return a sort key that places NaN last. Sorting NaN itself would leave the other scores unordered."""
    is_nan = isinstance(score, float) and math.isnan(score)
    return is_nan, 0 if is_nan else score


def _read_scores(names: Sequence[str], by: str, get_metadata: _MetadataGetter) -> dict[str, float]:
    """Return the value of the metadata key `by` for each of `names`, negated if necessary so that lower is better.

    A snapshot without that value, or with a corrupt manifest, is omitted: it may be the best, so it is not deleted.
    """
    key = by.removeprefix("-")
    metadata_by_name = {}
    for name in names:
        with suppress(CorruptManifestError, NameNotFoundError):  # the latter if another job has just deleted it
            metadata_by_name[name] = get_metadata(name)
    if metadata_by_name and not any(key in metadata for metadata in metadata_by_name.values()):
        known_keys = sorted(set().union(*metadata_by_name.values()))
        raise SurgeryError(
            f"None of the matching snapshots has the metadata key {key!r}.",
            suggest_similar_names(key, known_keys) or "Record it as metadata when you take a snapshot.",
        )
    scores = {}
    for name, metadata in metadata_by_name.items():
        value = metadata.get(key)
        if isinstance(value, (int, float)):
            scores[name] = value if key == by else -value
        elif value is not None:
            raise SurgeryError(
                f"The metadata key {key!r} of the snapshot {name!r} is {reprlib.repr(value)}, expected a number.",
                "Rank by another key, or delete that snapshot by its name.",
            )
    return scores
