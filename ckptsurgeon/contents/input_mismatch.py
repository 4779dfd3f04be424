"""The change record for inputs of `merge`, `average` or `copy` that do not describe one model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckptsurgeon.contents.changes import Change


@dataclass(eq=False, repr=False)
class InputMismatch(Change):
    """How one input differs from the checkpoint that it was combined with. Each difference is a phrase."""

    destination_label: str
    source_label: str
    config_differences: Mapping[str, str]  # by the dotted key of the destination's config
    other_differences: Sequence[str]
