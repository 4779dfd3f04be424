"""Validating the options of `merge` and `average` against their method."""

import math
import numbers
from collections.abc import Mapping, Sequence

from ckptsurgeon.edits.merging.methods import METHODS, MergeMethod
from ckptsurgeon.errors import SurgeryError, format_option, is_command_line
from ckptsurgeon.text import format_count

_OPTION_DESCRIPTIONS = {
    "base": "the checkpoint that was fine-tuned",
    "density": "the fraction of each fine-tune's changes to keep",
}


def validate_merge_options(
    edit: str, method: str, base: object, density: float | None = None, seed: int | None = None
) -> None:
    """Raise if `edit` has no `method`, or if an option is missing, unused by the method, or out of range."""
    edit_methods = {name: definition for name, definition in METHODS.items() if definition.edit == edit}
    if method not in edit_methods:
        hint = f" {method} is a method of {METHODS[method].edit}." if method in METHODS else ""
        raise SurgeryError(f"{edit} has no method {method!r}.{hint}", f"Use one of {', '.join(edit_methods)}.")
    for option, value in {"base": base, "density": density, "seed": seed}.items():
        _validate_option_presence(option, value, method, edit_methods)
    if density is not None and not (isinstance(density, numbers.Real) and 0 < density <= 1):
        raise SurgeryError(f"The density must be above 0 and at most 1, not {density!r}.")
    if seed is not None and not isinstance(seed, numbers.Integral):
        raise SurgeryError(f"The seed must be an integer, not {seed!r}.")


def _validate_option_presence(option: str, value: object, method: str, edit_methods: Mapping[str, MergeMethod]) -> None:
    option_name = _format_option_name(option)
    if value is None:
        if option in edit_methods[method].required:
            raise SurgeryError(f"The method {method} needs {option_name}: {_OPTION_DESCRIPTIONS[option]}.")
        return
    accepting_methods = [
        name for name, definition in edit_methods.items() if option in (*definition.required, *definition.optional)
    ]
    if method not in accepting_methods:
        raise SurgeryError(
            f"The method {method} does not use {option_name}.",
            f"Omit {option_name}, or select a method that uses it, "
            f"such as {format_option('method', accepting_methods[0])}.",
        )


def validate_run_options(method: str, weights: Sequence[float] | None, last: int | None, ema: float | None) -> None:
    """Raise if `last` or `ema`, of which at least one is given, is out of range or conflicts with another option."""
    if last is not None and not (isinstance(last, numbers.Integral) and last >= 2):
        raise SurgeryError(f"{_format_option_name('last')} must be an integer of at least 2, not {last!r}.")
    if ema is not None and not (isinstance(ema, numbers.Real) and 0 < ema < 1):
        raise SurgeryError(f"The decay {_format_option_name('ema')} must be above 0 and below 1, not {ema!r}.")
    if method != "mean" or weights is not None:
        conflict = _format_option_name("weights") if method == "mean" else format_option("method", method)
        option_name = _format_option_name("last" if ema is None else "ema")
        raise SurgeryError(
            f"{option_name} cannot be combined with {conflict}.", f"Omit {option_name}, and list the checkpoints."
        )


def _format_option_name(option: str) -> str:
    return f"--{option}" if is_command_line.get() else f"`{option}`"


def parse_weights(weights: Sequence[float] | None, checkpoint_count: int) -> list[float]:
    """Return one finite weight per checkpoint. The default is 1."""
    weights = [1.0] * checkpoint_count if weights is None else weights
    if len(weights) != checkpoint_count:
        raise SurgeryError(
            f"There are {len(weights)} weights for {format_count(checkpoint_count, 'checkpoint')}.",
            "Pass one weight per checkpoint, excluding the base.",
        )
    for weight in weights:
        if not math.isfinite(weight):
            raise SurgeryError(f"A weight must be a finite number, not {weight}.")
    return [float(weight) for weight in weights]


def normalize_weights(weights: Sequence[float]) -> list[float]:
    """Return the weights of a mean, scaled to a sum of 1."""
    if len(weights) < 2:
        raise SurgeryError(f"An average needs at least two checkpoints, not {len(weights)}.")
    if min(weights) < 0 or not any(weights):
        raise SurgeryError(f"The weights of an average must not be negative, nor all zero, but are {list(weights)}.")
    return [weight / sum(weights) for weight in weights]
