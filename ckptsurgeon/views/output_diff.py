"""The part of a `Diff` that compares two models' outputs, and its text form."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from ckptsurgeon.text import format_section
from ckptsurgeon.views.distances import Distance


@dataclass(frozen=True)
class Divergence:
    """The first submodule call whose output the other model does not reproduce.

    Attributes:
        name_a: The submodule's name in `a`. It is None if it runs only in `b`, and empty for the model itself.
        name_b: The same for `b`.
        call_index: The number of earlier calls of that submodule.
        relative_l2: The distance between the two outputs, estimated to a few percent. None if they are not comparable.
        detail: The difference as text.
    """

    name_a: str | None
    name_b: str | None
    call_index: int
    relative_l2: float | None
    detail: str

    @property
    def name(self) -> str:
        """The submodule's name in `b`, or in `a` if it runs only there."""
        return (self.name_a or "") if self.name_b is None else self.name_b

    def __str__(self) -> str:
        label = self.name or "the model's own forward method"
        if self.name_a and self.name_b and self.name_a != self.name_b:
            label = f"{self.name_a} -> {self.name_b}"
        call = f", call {self.call_index + 1}" if self.call_index else ""
        return f"{label}{call}  ({self.detail})"


@dataclass(frozen=True)
class OutputDiff:
    """The differences between the outputs of two models. It is true if they `changed`.

    Attributes:
        changed: Whether any output differs by more than rounding.
        distances: `max_abs`, `relative_l2` and `cosine` of each comparable output, by a path such as `output.logits`.
        details: For each output whose shape or NaNs changed, or that only one model returns, that change as text.
        tolerance: The largest `relative_l2` that counts as rounding. It depends on the models' dtypes.
        first_divergence: Where the change starts. None unless the outputs changed.
    """

    changed: bool
    distances: dict[str, Distance]
    details: dict[str, str]
    tolerance: float
    first_divergence: Divergence | None

    def __bool__(self) -> bool:
        return self.changed

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as plain data."""
        divergence = self.first_divergence
        return {
            "changed": self.changed,
            "distances": {path: distance.to_dict() for path, distance in self.distances.items()},
            "details": self.details,
            "tolerance": self.tolerance,
            "first_divergence": divergence and {"name": divergence.name, **asdict(divergence)},
        }

    def format_lines(self) -> list[str]:
        """Return the sections that a `Diff` prints."""
        differences = [f"{path}: {detail}" for path, detail in self.details.items()]
        differences += [
            f"{path}: {_format_distance(distance)}" for path, distance in self.distances.items() if distance.max_abs
        ]
        if self.changed:
            summary = "changed"
        elif differences:
            summary = f"within the rounding tolerance (rel L2 {self.tolerance:.2g})"
        else:
            summary = "identical"
        divergences = [str(self.first_divergence)] if self.first_divergence else []
        return format_section("outputs", [summary, *differences]) + format_section("from", divergences)


def _format_distance(distance: Distance) -> str:
    cosine = "" if math.isnan(distance.cosine) else f", cosine {distance.cosine:.4f}"
    return f"rel L2 {distance.relative_l2:.3g}, max abs {distance.max_abs:.3g}{cosine}"
