"""Comparing the activations of two models: by fingerprint, which ignores their layout, and element by element."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from ckptsurgeon.model.forward_passes import MASK_THRESHOLD
from ckptsurgeon.tensors.lazy import Shape

TOLERANCE = 1e-3
"""The largest difference of two equal activations, relative to their largest magnitude."""

REAL_WEIGHTS_TOLERANCE = 3e-3
"""The same for a model's own weights. Initial ones are so small that an eps of 1e-6 for 1e-12 has an effect of 1e-3."""

_EXTREME_COUNT = 16
_MAX_PERMUTED_DIMS = 4


def compute_fingerprint(activation: torch.Tensor) -> torch.Tensor:
    """Return statistics of `activation` that do not change when it is reshaped, permuted or padded with zeros.

    Most are its largest magnitudes. In a sum, a change of each element by 1% nearly cancels, but an extreme keeps it.
    """
    values = torch.view_as_real(activation.resolve_conj()) if activation.is_complex() else activation
    values = values.reshape(-1).float()
    magnitudes = values.abs()
    extremes = magnitudes.topk(min(_EXTREME_COUNT, len(values))).values
    if len(extremes) and extremes[0] > -MASK_THRESHOLD and (values < MASK_THRESHOLD).any():
        return compute_fingerprint(values.masked_fill(values < MASK_THRESHOLD, 0))  # a mask would dominate them all
    sums = torch.stack([magnitudes.sum(), values.clamp(min=0).sum()])
    return torch.cat([sums, extremes, torch.zeros(_EXTREME_COUNT - len(extremes))])


class FingerprintTable:
    """Fingerprints that can be searched for those that equal a given one."""

    def __init__(self, fingerprints: Sequence[torch.Tensor]) -> None:
        self._rows = torch.stack(list(fingerprints)) if fingerprints else torch.empty(0, _EXTREME_COUNT + 2)

    def find_indices(self, fingerprint: torch.Tensor) -> list[int]:
        # Both sums are relative to the sum of magnitudes, and all extremes to the largest one.
        scales = torch.cat([fingerprint[0].expand(2), fingerprint[2].expand(_EXTREME_COUNT)])
        are_equal = ((self._rows - fingerprint).abs() <= TOLERANCE * scales).all(1) & fingerprint.isfinite().all()
        return are_equal.nonzero().flatten().tolist()


def compute_difference(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest difference of two elements, relative to the largest magnitude in `expected`.

    The tensors may differ in the order of their dimensions, as NCHW and NLC do. The result is infinite if they cannot
    be aligned, or if one contains a NaN.
    """
    if actual.numel() != expected.numel() or not actual.numel():
        return math.inf
    actual = actual.squeeze()
    expected = expected.squeeze()
    if actual.ndim < expected.ndim:
        aligned = ((actual, expected.permute(dims)) for dims in iter_alignments(expected.shape, actual.shape))
    else:
        aligned = ((actual.permute(dims), expected) for dims in iter_alignments(actual.shape, expected.shape))
    return min((_compare_elements(*pair) for pair in aligned), default=math.inf)


def _compare_elements(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual = actual.reshape(-1)
    expected = expected.reshape(-1)
    is_masked = (actual < MASK_THRESHOLD) & (expected < MASK_THRESHOLD)
    if is_masked.any() and not is_masked.all():  # a logit of -1e9 would hide any difference in the others
        actual = actual[~is_masked]
        expected = expected[~is_masked]
    difference = torch.where(actual == expected, 0, actual - expected).abs().max()  # equal infinities are equal
    scale = expected.nan_to_num(posinf=0, neginf=0).abs().max()
    return float((difference / scale).nan_to_num(nan=math.inf, posinf=math.inf)) if difference else 0.0


def iter_alignments(shape: Shape, merged_shape: Shape) -> Iterator[tuple[int, ...]]:
    """Yield the permutations of `shape` from which merging adjacent dimensions gives `merged_shape`."""
    dims = tuple(range(len(shape)))
    merged_strides = set(itertools.accumulate(merged_shape, int.__mul__))
    for order in itertools.permutations(dims) if len(dims) <= _MAX_PERMUTED_DIMS else [dims]:
        if merged_strides <= set(itertools.accumulate((shape[dim] for dim in order), int.__mul__)):
            yield order


def compute_output_difference(actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> float:
    """Return the largest `compute_difference` of the outputs that both models return, or infinity if there is none.

    Outputs of one size are paired by their paths, and the others in order: a mean and a variance must not be swapped.
    The first output of at least one model must be paired, so that equal hidden states do not hide unequal logits.
    """
    common_paths = [path for path in actual if path in expected and actual[path].numel() == expected[path].numel()]
    pairs = [(actual[path], expected[path]) for path in common_paths]
    unpaired_by_size = defaultdict(list)
    for path, tensor in expected.items():
        if path not in common_paths:
            unpaired_by_size[tensor.numel()].append(tensor)
    for path, tensor in actual.items():
        if path not in common_paths and unpaired_by_size[tensor.numel()]:
            pairs.append((tensor, unpaired_by_size[tensor.numel()].pop(0)))
    first_actual = next(iter(actual.values()))
    first_expected = next(iter(expected.values()))
    if not any(pair[0] is first_actual or pair[1] is first_expected for pair in pairs):
        return math.inf
    return max(compute_difference(*pair) for pair in pairs)
