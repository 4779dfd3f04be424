"""The errors of matching by activations."""

import math
from collections.abc import Collection

from ckptsurgeon.activations.assignment import UnmatchedWeightError
from ckptsurgeon.activations.comparisons import REAL_WEIGHTS_TOLERANCE
from ckptsurgeon.activations.runner import ModelRunner
from ckptsurgeon.activations.verification import DivergentOperators
from ckptsurgeon.errors import SurgeryError, format_option
from ckptsurgeon.names.folding import format_name_list, suggest_selector

_SELECTION_ADVICE = "To match only the layers before that point, select them with only or exclude."
_SETTINGS_ADVICE = (
    "Build both models with the same settings, such as the activation function, the head count, eps and the pooling."
)


def build_divergence_error(divergence: DivergentOperators | None) -> SurgeryError:
    return SurgeryError(
        f"The target and the source compute different functions. {_describe_divergence(divergence)}",
        f"{_SETTINGS_ADVICE} {_SELECTION_ADVICE}",
    )


def build_real_weights_error(difference: float, divergence: DivergentOperators | None) -> SurgeryError:
    if math.isinf(difference):
        return SurgeryError(
            "The source's activations for example_inputs contain NaN, so the match cannot be verified.",
            "Check the source's weights and example_inputs.",
        )
    return SurgeryError(
        f"The target and the source agree on random weights, but with the source's weights they differ by "
        f"{difference:.1e} of the range of their activations. Expected at most {REAL_WEIGHTS_TOLERANCE:.0e}. "
        f"{_describe_divergence(divergence) if divergence else ''}",
        _SETTINGS_ADVICE,
    )


def _describe_divergence(divergence: DivergentOperators | None) -> str:
    if divergence is None:
        return "The target's outputs are not the source's outputs, although the source computes the same values."
    source_text = f" At that point, the source runs {divergence.source}." if divergence.source else ""
    return f"The first operator that diverges is {divergence.target}.{source_text}"


def build_unmatched_weight_error(
    error: UnmatchedWeightError, source: ModelRunner, target: ModelRunner, unassigned_names: Collection[str]
) -> SurgeryError:
    """Advise an exclusion only if it covers `unassigned_names`, since no later layer could be matched."""
    name = error.name
    module_name = name.rpartition(".")[0]
    shapes = [f"{other} {tuple(source.tensors[other].shape)}" for other in dict.fromkeys(error.source_names)]
    cause = f": the source applies {', '.join(shapes[:3])} to the same input" if shapes else ""
    selector = module_name if module_name and name.endswith(".weight") else name
    if all(f"{other}.".startswith(f"{selector}.") for other in unassigned_names):
        advice = f"To keep the target's own values, use {format_option('exclude', selector)}."
    else:
        advice = f"Build both models with the same sizes and the same number of layers. {_SELECTION_ADVICE}"
    return SurgeryError(f"The source has no weight for {name} {tuple(target.tensors[name].shape)}{cause}.", advice)


def build_depth_error(name: str, source_name: str) -> SurgeryError:
    return SurgeryError(
        f"The source has more layers than the target, so {name} would get the values of {source_name}.",
        f"Build both models with the same number of layers, or add {name.rpartition('.')[0] or name} to exclude.",
    )


def build_insensitive_input_error(name: str) -> SurgeryError:
    return SurgeryError(
        f"The outputs for example_inputs do not depend on {name}, so they cannot show which source weight it needs.",
        "Pass an input with several distinct tokens or positions. If the model never uses that weight, exclude it.",
    )


def build_unverified_error(names: Collection[str], target: ModelRunner, *, may_skip: bool) -> SurgeryError:
    exclusion = format_option("exclude", suggest_selector(names, target.view.tensors))
    return SurgeryError(
        f"The forward pass on example_inputs does not use {format_name_list(names)}, so no match can be verified.",
        "Pass inputs that use these tensors"
        + (f", or keep their values with {exclusion} or {format_option('on_missing', 'skip')}." if may_skip else "."),
    )
