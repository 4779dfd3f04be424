"""The options of a transfer: `rename`, `on_missing` and `on_mismatch`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

lazy import torch

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.names.patch_grid import PatchGrid
from ckptsurgeon.names.selectors import Names

MissingPolicy = Literal["error", "skip"]
MismatchPolicy = Literal["error", "skip", "overlap", "interpolate", "channels", "transpose", "inflate"]
type ShapeAdapter = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes the source tensor and the current tensor, and returns the new value."""

type OnMissing = MissingPolicy | Mapping[Any, MissingPolicy]
type OnMismatch = MismatchPolicy | ShapeAdapter | Mapping[Any, MismatchPolicy | ShapeAdapter]
type RenameRules = Mapping[str, str] | Literal["auto"]
type Policy = str | ShapeAdapter


class LoadOptions(NamedTuple):
    """The user's options for `load` and `copy`. Other callers pass None instead, so that errors do not suggest them."""

    rename: RenameRules | None = None
    on_missing: OnMissing = "error"
    on_mismatch: OnMismatch = "error"
    find_source_grids: Callable[[str], Iterable[PatchGrid]] | None = None  # by table name, if the source is a model

    @property
    def user_rules(self) -> Mapping[str, str] | None:
        """The rename rules that the caller wrote, if any."""
        return None if self.rename == "auto" else self.rename


class PolicyTable:
    """The `on_missing` or `on_mismatch` choice for each name."""

    def __init__(
        self,
        argument: str,
        value: Policy | Mapping[Any, Policy],
        choices: Sequence[str],
        names: Names,
        *,
        accepts_function: bool = False,
    ) -> None:
        """Validate `value` and resolve its selectors.

        Args:
            argument: The option's name, for error messages.
            value: One choice for all names, or a choice per selector. A name that no selector matches uses "error".
            choices: The valid choices.
            names: The names that the selectors search.
            accepts_function: Whether a `ShapeAdapter` is a valid choice too.
        """
        rules = value if isinstance(value, Mapping) else {}
        used_choices = list(value.values()) if isinstance(value, Mapping) else [value]
        for choice in used_choices:
            if choice not in choices and not (accepts_function and callable(choice)):
                function = ", or a function of the source tensor and the current tensor" if accepts_function else ""
                raise SurgeryError(f"{argument} cannot be {choice!r}.", f"Use one of {', '.join(choices)}{function}.")
        self.default: Policy = "error" if isinstance(value, Mapping) else value
        self.rules = {name: choice for name, (choice, _) in names.match_rules(rules.items()).items()}

    def __getitem__(self, name: str) -> Policy:
        return self.rules.get(name, self.default)

    def includes_policy(self, choice: str) -> bool:
        return choice == self.default or choice in self.rules.values()
