"""The interface of a reinitialisation target: a file, a live model, or a file with its model."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckptsurgeon.contents.report import Report
from ckptsurgeon.errors import SurgeryError, is_command_line
from ckptsurgeon.init.assignment import Assignment
from ckptsurgeon.init.seeds import Seed
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.tensors.lazy import LazyTensor

type InitFunction = Callable[..., object]
"""A user's function of one module, or a method without arguments."""


class InitResult(NamedTuple):
    values: dict[str, LazyTensor]  # by the first name of each tie
    report: Report


class ReinitTarget:
    """The tensors to be reinitialised. This base class is for a file alone. Subclasses also have a model."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination

    def get_seed_name(self, name: str) -> str:
        """Return the name from which the seed of the tensor `name` is derived."""
        return name

    def get_padding_rows(self, name: str) -> Sequence[int]:
        """Return the rows of the embedding `name` that receive no gradient, and so would remain random."""
        return ()

    def compute_model_values(self, assignment: Assignment, seed: Seed, function: InitFunction | None) -> InitResult:
        """Compute the values that need the model: init code's results, and a computed weight's stored tensors."""
        if None in assignment.schemes.values():
            scheme_option = "--init '*.bias' zeros" if is_command_line.get() else 'init="zeros"'
            model_option = "--model MODULE:FACTORY" if is_command_line.get() else "factory=..."
            raise SurgeryError(
                f"{self.destination.names.label} contains no init code.",
                f"Pass schemes, as in {scheme_option}, or pass its model with {model_option}.",
            )
        return InitResult({}, Report())
