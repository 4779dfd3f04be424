"""The change records of `extract-lora` and of a reduction of an adapter's rank."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ckptsurgeon.contents.changes import Change


@dataclass(eq=False, repr=False)
class Approximated(Change):
    """Matrices were approximated at a lower rank. This takes long, so a save computes it after all validation."""

    compute_shares: Callable[[], Mapping[str, float]]  # computes the factors, and returns `Report.retained`


@dataclass(eq=False, repr=False)
class AdapterExtracted(Change):
    """The checkpoint is an adapter that was derived from the checkpoints at the local `input_paths`."""

    input_paths: Sequence[str]


def compute_approximations(changes: Iterable[Change]) -> dict[str, float]:
    """Compute the approximations in `changes`, and return the share of each layer that remains after all of them."""
    shares: dict[str, float] = {}
    for change in changes:
        if isinstance(change, Approximated):
            shares |= {layer: share * shares.get(layer, 1) for layer, share in change.compute_shares().items()}
    return shares
