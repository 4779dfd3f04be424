"""Runs two models on the same inputs, and compares their outputs."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import nn

from ckptsurgeon.devices.torch_bridge import as_lazy_tensor
from ckptsurgeon.model.activation_sketches import record_forward_pass
from ckptsurgeon.model.forward_passes import MASK_THRESHOLD, ExampleInputs
from ckptsurgeon.views.distances import Distance, compute_distances
from ckptsurgeon.views.divergence import find_first_divergence, pair_outputs
from ckptsurgeon.views.output_diff import OutputDiff


class _Tolerance(NamedTuple):
    """The relative L2 distances that rounding in one dtype can cause."""

    same_dtype: float  # both models use it, so only the order of operations differs
    after_cast: float  # one model is more precise, so each layer adds an error


_TOLERANCES = {  # least precise first
    torch.bfloat16: _Tolerance(1e-2, 5e-2),
    torch.float16: _Tolerance(2e-3, 1e-2),
    torch.float32: _Tolerance(1e-4, 1e-4),
    torch.float64: _Tolerance(1e-10, 1e-10),
}


def compare_outputs(a: nn.Module, b: nn.Module, example_inputs: ExampleInputs) -> OutputDiff:
    old = record_forward_pass(a, example_inputs, f"a ({type(a).__name__})")
    new = record_forward_pass(b, example_inputs, f"b ({type(b).__name__})")
    tolerance = _choose_tolerance(_find_lowest_precision(a, old.dtypes), _find_lowest_precision(b, new.dtypes))
    pairs, details = pair_outputs(old.outputs, new.outputs)
    for path, (old_tensor, new_tensor) in list(pairs.items()):
        detail = _describe_incomparable_pair(old_tensor, new_tensor)
        if detail:
            details[path] = detail
            del pairs[path]
    distances = _compute_output_distances(pairs)
    # Integers, such as token ids, are not subject to rounding.
    changed_distances = [
        distance.relative_l2
        for path, distance in distances.items()
        if not distance.relative_l2 <= (tolerance if pairs[path][0].is_floating_point() else 0)
    ]
    if not details and not changed_distances:
        return OutputDiff(False, distances, details, tolerance, None)
    divergence = find_first_divergence(old.calls, new.calls, tolerance, min(changed_distances, default=1))
    return OutputDiff(True, distances, details, tolerance, divergence)


def _find_lowest_precision(model: nn.Module, activation_dtypes: Iterable[torch.dtype]) -> torch.dtype:
    dtypes = {*activation_dtypes, *(parameter.dtype for parameter in model.parameters())}
    return next((dtype for dtype in _TOLERANCES if dtype in dtypes), torch.float32)


def _choose_tolerance(old_dtype: torch.dtype, new_dtype: torch.dtype) -> float:
    if old_dtype is new_dtype:
        return _TOLERANCES[old_dtype].same_dtype
    return max(_TOLERANCES[old_dtype].after_cast, _TOLERANCES[new_dtype].after_cast)


def _describe_incomparable_pair(old: torch.Tensor, new: torch.Tensor) -> str | None:
    """Return why `old` and `new` have no finite distance, or None if they have one."""
    if old.shape != new.shape:
        return f"{tuple(old.shape)} -> {tuple(new.shape)}"
    for label, find_elements in (("NaN", torch.isnan), ("+inf", torch.isposinf), ("-inf", torch.isneginf)):
        old_mask = find_elements(old)
        new_mask = find_elements(new).to(old.device)
        if not torch.equal(old_mask, new_mask):
            return f"{int(old_mask.sum()):,} -> {int(new_mask.sum()):,} {label} of {old.numel():,} elements"
    if old.numel() and old.isnan().all():
        return "NaN in both models, so they cannot be compared"
    return None


def _compute_output_distances(pairs: Mapping[str, tuple[torch.Tensor, torch.Tensor]]) -> dict[str, Distance]:
    unmasked_pairs = (_zero_shared_mask(old, new.to(old.device)) for old, new in pairs.values())
    lazy_pairs = [(as_lazy_tensor(old), as_lazy_tensor(new)) for old, new in unmasked_pairs]
    return dict(zip(pairs, compute_distances(lazy_pairs), strict=True))


def _zero_shared_mask(old: torch.Tensor, new: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Zero the elements that both tensors mask with a value such as -1e9, which would dominate their norms."""
    if not (old.is_floating_point() and new.is_floating_point() and (old < MASK_THRESHOLD).any()):
        return old, new
    is_equal = (old.to(new.dtype) == new) | (new.to(old.dtype) == old)
    is_equal |= (old == torch.finfo(old.dtype).min) & (new == torch.finfo(new.dtype).min)
    is_mask = is_equal & (old < MASK_THRESHOLD)
    return old.masked_fill(is_mask, 0), new.masked_fill(is_mask, 0)
