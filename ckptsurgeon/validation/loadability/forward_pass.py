"""Runs a config's model on the meta device, which finds settings that load and then fail on the first input."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

lazy import torch

from ckptsurgeon.contents.config.architecture import (
    Architecture,
    get_call_limit,
    try_build_architecture,
    use_meta_device,
)
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.libraries import transformers_api
from ckptsurgeon.libraries.warning_suppression import suppress_library_warnings
from ckptsurgeon.limits import LimitExceededError
from ckptsurgeon.text import truncate_middle

_MAX_ERROR_LENGTH = 200  # characters


class _ForwardErrors(NamedTuple):
    """The errors of a model's forward passes. A field is None if the pass succeeds or is inconclusive."""

    with_labels: str | None = None
    without_labels: str | None = None


def find_forward_error(index: Index, architecture: Architecture, previous: Architecture | None) -> str | None:
    """Describe a forward pass error of `architecture` that does not occur in a reference model of its class.

    The reference distinguishes a wrong config from unsuitable inputs. It is `previous`, the model before the
    edits, or else the model of the class's default config.
    """
    if not transformers_api.is_pretrained_model(architecture.model):
        return None
    errors = _run_forward_passes(architecture, get_call_limit(index))
    if not any(errors):
        return None
    is_same_class = previous is not None and previous.name == architecture.name
    reference = previous if is_same_class else _build_default_architecture(index, architecture)
    if reference is None:
        return None
    reference_errors = _run_forward_passes(reference, get_call_limit(index))
    if errors.without_labels and not reference_errors.without_labels:
        return f"a forward pass of {architecture.name} fails ({errors.without_labels})"
    if errors.with_labels and not reference_errors.with_labels:
        return f"a forward pass of {architecture.name} with labels fails ({errors.with_labels})"
    return None


def _build_default_architecture(index: Index, architecture: Architecture) -> Architecture | None:
    """Build the default model of the class. Returns None for a composite model, which may download configs."""
    model = architecture.model
    if model.config.sub_configs or model.main_input_name != "input_ids":
        return None
    config = {"model_type": model.config.model_type, "architectures": [architecture.name]}
    try:
        return try_build_architecture(replace(index, config=config))
    except LimitExceededError:
        return None


def _run_forward_passes(architecture: Architecture, call_limit: int) -> _ForwardErrors:
    model = architecture.model.eval()
    with suppress_library_warnings():
        transformers_api.select_static_shape_experts(model)
        with torch.device("meta"):
            candidates = transformers_api.build_example_inputs(model)
        labeled = [inputs for inputs in candidates if "labels" in inputs]
        unlabeled = [inputs for inputs in candidates if "labels" not in inputs]
        error_with_labels = _try_forward_inputs(model, labeled, call_limit)
        if labeled and error_with_labels is None:
            return _ForwardErrors()
        return _ForwardErrors(error_with_labels, _try_forward_inputs(model, unlabeled, call_limit))


def _try_forward_inputs(model: Any, candidates: Iterable[dict[str, Any]], call_limit: int) -> str | None:
    """Run `model` on `candidates`. Returns the first error if all fail, and None otherwise."""
    first_error = None
    for inputs in candidates:
        try:
            with torch.no_grad(), use_meta_device(call_limit):
                model(**inputs)
        except Exception as error:
            if _is_inconclusive(error):
                return None
            first_error = first_error or f"{type(error).__name__}: {' '.join(str(error).split())}"
        else:
            return None
    return first_error and escape_control_characters(truncate_middle(first_error, _MAX_ERROR_LENGTH))


def _is_inconclusive(error: Exception) -> bool:
    """Whether `error` is caused by the meta device, a missing package or the call limit, and not by the config."""
    return isinstance(error, (NotImplementedError, ImportError, LimitExceededError)) or "meta" in str(error).lower()
