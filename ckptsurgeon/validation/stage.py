"""The validation stage: runs every invariant on a checkpoint."""

from collections.abc import Iterator

from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.validation import agreement, conservation, dependents, encodings, loadability
from ckptsurgeon.validation.violation import Invariant, PlannedOutput, Violation

# Loadability comes last, because it may build the config's model, which takes seconds.
INVARIANTS: tuple[Invariant, ...] = (
    agreement.find_violations,
    encodings.find_violations,
    dependents.find_violations,
    conservation.find_violations,
    loadability.find_violations,
)


def find_violations(index: Index, output: PlannedOutput | None = None) -> Iterator[Violation]:
    for invariant in INVARIANTS:
        yield from invariant(index, output)


def validate_output(index: Index, output: PlannedOutput) -> None:
    """Raise `SurgeryError` for the first violation in saving `index` as `output`."""
    for violation in find_violations(index, output):
        raise SurgeryError(violation.problem, violation.advice)
