"""Infers quantized weights of unknown formats from their structure: a low-precision matrix with compatible scales.

The scales may be siblings of the matrix, in a container of its layer, or under its name in a parallel container. Names
only add evidence. Without such evidence, a sample of the values distinguishes scales from weights and codes from masks.
"""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from ckptsurgeon.names.conventions import BUFFER_NAMES
from ckptsurgeon.names.segments import get_common_path, iter_prefixes
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.lazy import LazyTensor

_SCALE_NAME = re.compile(r"(?<!layer_)scale|absmax|amax|zero_?point|qparam|codebook", re.IGNORECASE)
_DATA_NAME = re.compile(
    r"(^|[._])(rng|random|seed|mask|obs|observation|replay|frame|image|pixel|label|position)s?($|[._])", re.IGNORECASE
)
_PLAIN_LEAVES = frozenset({"weight", "bias", "logit_scale", *BUFFER_NAMES})
_MIN_SIMILARITY = 2  # in shared characters; see `_compute_name_similarity`
_NEIGHBOR_COUNT = 8  # on each side of a name, in sort order
_SAMPLE_SIZE = 4096  # in elements
_MAX_CODES_PER_BYTE = 8


def infer_quantized_tensor_groups(
    tensors: Mapping[str, LazyTensor], candidates: Sequence[str], scalars: Collection[str], claimed: Collection[str]
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yield each of `candidates` that is quantized, with the tensors and the scalars that decode it.

    Args:
        tensors: All tensors of the checkpoint.
        candidates: The names of the tensors whose dtype can store codes.
        scalars: The names of the Python floats in the checkpoint.
        claimed: The names that belong to weights in known layouts.
    """
    matrices = _remove_zero_points(tensors, [name for name in candidates if _may_be_codes(name, tensors[name])])
    if not matrices:
        return
    layers = _LayerIndex(tensors, matrices, claimed)
    groups = _find_quantized_groups(layers, tensors, [*tensors, *filter(_SCALE_NAME.search, scalars)], claimed)
    for codes, names in groups.items():
        tensor_names = [name for name in names if name in tensors and name not in groups]
        scalar_names = [name for name in names if name not in tensors]
        yield codes, tensor_names, scalar_names


def _find_quantized_groups(
    layers: _LayerIndex, tensors: Mapping[str, LazyTensor], names: Sequence[str], claimed: Collection[str]
) -> dict[str, list[str]]:
    """Group the unclaimed `names` by the matrix that they may decode. Return only the groups that contain a scale."""
    names_by_codes: dict[str, list[str]] = defaultdict(list)
    for name in names:
        if name not in claimed:
            for codes in layers.find_owner_matrices(name):
                names_by_codes[codes].append(name)
    return {
        codes: members
        for codes, members in names_by_codes.items()
        if any(layers.is_scale(name, codes) for name in members) and not _is_mask(tensors[codes])
    }


def find_unmatched_layer_tensors(
    tensors: Mapping[str, LazyTensor], weights: Collection[str], claimed: Collection[str]
) -> dict[str, list[str]]:
    """Map the codes in `weights` to the tensors of their layer that are not `claimed`, such as a zero point."""
    layer_prefixes = {
        _get_parent_prefix(name) for name in tensors if _get_last_segment(name) == "weight" or name in weights
    }
    codes_by_prefix: dict[str, list[str]] = defaultdict(list)
    for codes in weights:
        codes_by_prefix[_get_parent_prefix(codes)].append(codes)
    unexplained: dict[str, list[str]] = defaultdict(list)
    for name in tensors:
        leaf = _get_last_segment(name)
        if name in claimed or leaf in _PLAIN_LEAVES or leaf.endswith("bias"):
            continue
        prefix = next((prefix for prefix in iter_prefixes(name) if prefix in layer_prefixes), "")
        for codes in codes_by_prefix.get(prefix, ()):
            if _may_belong_to_weight(tensors, name, codes, prefix):
                unexplained[codes].append(name)
    return unexplained


def _may_belong_to_weight(tensors: Mapping[str, LazyTensor], name: str, codes: str, layer_prefix: str) -> bool:
    if _get_last_segment(codes) == "weight" or name.startswith((f"{codes}_", f"{codes}.")):
        return True
    stem = codes[: codes.rfind("_") + 1] or codes  # without modules, `fc1_zero` is in the layer of `fc1_weight`
    is_in_layer = bool(layer_prefix) or name.startswith(stem)
    return is_in_layer and tensors[name].size < tensors[codes].size


class _LayerIndex:
    """Looks up the candidate matrices that a name may belong to."""

    def __init__(self, tensors: Mapping[str, LazyTensor], matrices: Sequence[str], claimed: Collection[str]) -> None:
        self._tensors = tensors
        self._matrices_by_prefix: dict[str, list[str]] = defaultdict(list)
        self._matrices_by_suffix: dict[str, list[str]] = defaultdict(list)
        for name in sorted(matrices):
            self._matrices_by_prefix[_get_parent_prefix(name)].append(name)
        for name in matrices:
            if not _is_vector(tensors[name]):
                for suffix in [*_list_suffixes(name), *_list_suffixes(_get_parent_prefix(name)[:-1])]:
                    self._matrices_by_suffix[suffix].append(name)
        self._reversed_by_prefix = {
            prefix: sorted(name[::-1] for name in names) for prefix, names in self._matrices_by_prefix.items()
        }

        plain_weights = _find_unquantized_weights(tensors, min(tensors[name].size for name in matrices))
        self._plain_prefixes = {
            _get_parent_prefix(name) for name in plain_weights if _get_last_segment(name) == "weight"
        }
        self._layer_counts: Counter[str] = Counter()  # the number of layers at or below each prefix
        self._example_layers: dict[str, str] = {}  # the prefix of one of those layers
        for prefix in {_get_parent_prefix(name) for name in (*matrices, *plain_weights, *claimed)}:
            ancestors = list(iter_prefixes(prefix))
            self._layer_counts.update(ancestors)
            self._example_layers.update(dict.fromkeys(ancestors, prefix))

    def find_owner_matrices(self, name: str) -> list[str]:
        """Return the matrices that the tensor or scalar `name` may help to decode."""
        neighbors = [] if _get_last_segment(name) in _PLAIN_LEAVES else self._find_adjacent_matrices(name)
        owners = [codes for codes in neighbors if self._is_smaller_than_codes(name, codes)]
        if self._is_top_level_number(name):  # it may be a loss, so its name must be similar to the matrix's
            owners = [codes for codes in owners if _compute_name_similarity(name, codes) >= _MIN_SIMILARITY]
        if owners:
            return _select_most_similar_names(name, owners)
        parallel_matrices = [
            codes for codes in self._find_parallel_matrices(name) if self._is_smaller_than_codes(name, codes)
        ]
        return [] if self._is_plain_weight(name) else parallel_matrices

    def is_scale(self, name: str, codes: str) -> bool:
        """Whether `name` is evidence that `codes` is quantized."""
        data = self._tensors.get(name)
        matrix = self._tensors[codes]
        if data is not None and not _is_valid_scale_shape(data, matrix):
            return False
        shared_path = get_common_path([name.split("."), codes.split(".")])
        if data is None or _SCALE_NAME.search(name, len(shared_path)):
            return True
        prefix = _get_parent_prefix(codes)
        if matrix.dtype.bits > 8 or _is_vector(matrix) or prefix in self._plain_prefixes:
            return False
        if data.dtype is matrix.dtype and data.dtype.is_inexact:  # a model that was cast to FP8 without scales
            return False
        # If a layer's only matrix has 8 bits or fewer, a float tensor that tiles it is a scale, whatever its sign.
        is_own_layer = bool(prefix) and name.startswith(prefix) and self._layer_counts[prefix] == 1
        return (is_own_layer and data.dtype.is_inexact) or _has_one_sign(data)

    def _find_adjacent_matrices(self, name: str) -> Sequence[str]:
        """Return the sibling matrices of `name`, or else the matrices of the only layer below its nearest ancestor."""
        prefix = _get_parent_prefix(name)
        if prefix in self._reversed_by_prefix:
            by_start = _get_sorted_neighbors(self._matrices_by_prefix[prefix], name)
            by_end = [other[::-1] for other in _get_sorted_neighbors(self._reversed_by_prefix[prefix], name[::-1])]
            return list(dict.fromkeys([*by_start, *by_end]))
        ancestor = next(ancestor for ancestor in iter_prefixes(name) if ancestor in self._layer_counts)
        if self._layer_counts[ancestor] > 1:
            return ()
        return self._matrices_by_prefix.get(self._example_layers[ancestor], ())

    def _find_parallel_matrices(self, name: str) -> Sequence[str]:
        """Return the matrices whose path shares the longest suffix with `name` or with its container."""
        suffixes = [suffix for suffix in _list_suffixes(name) if suffix not in _PLAIN_LEAVES]
        if _get_last_segment(name) not in _PLAIN_LEAVES:
            suffixes += _list_suffixes(_get_parent_prefix(name)[:-1])
        for suffix in sorted(suffixes, key=len, reverse=True):
            matches = [
                codes
                for codes in self._matrices_by_suffix.get(suffix, ())
                if not self._is_sibling_or_counterpart(name, codes)
            ]
            if matches:
                return matches
        return ()

    def _is_top_level_number(self, name: str) -> bool:
        return "." not in name and not _SCALE_NAME.search(name) and self._tensors[name].size == 1

    def _is_sibling_or_counterpart(self, name: str, candidate: str) -> bool:
        """Whether `candidate` is a sibling of `name`, or its counterpart in another layer, as for zero points."""
        if _get_parent_prefix(candidate) == _get_parent_prefix(name):
            return True
        has_same_dtype = name in self._tensors and self._tensors[name].dtype is self._tensors[candidate].dtype
        return has_same_dtype and not self._is_smaller_than_codes(name, candidate)

    def _is_smaller_than_codes(self, name: str, codes: str) -> bool:
        data = self._tensors.get(name)
        if data is None:
            return True
        is_other_codes = data.dtype is self._tensors[codes].dtype and not _is_valid_scale_shape(
            data, self._tensors[codes]
        )
        return 0 < data.size < self._tensors[codes].size and not is_other_codes

    def _is_plain_weight(self, name: str) -> bool:
        """Whether `name` is the weight of an unquantized layer, even if it is named like a quantized one."""
        return _get_last_segment(name) == "weight" and _get_parent_prefix(name) + "bias" in self._tensors


def _find_unquantized_weights(tensors: Mapping[str, LazyTensor], min_size: int) -> list[str]:
    """Return the floating-point tensors wider than 8 bits that are named `weight` or have `min_size` elements."""
    return [
        name
        for name, data in tensors.items()
        if data.dtype.bits > 8
        and data.dtype.is_inexact
        and (_get_last_segment(name) == "weight" or data.size >= min_size)
    ]


def _get_parent_prefix(name: str) -> str:
    return name[: name.rfind(".") + 1]


def _get_last_segment(name: str) -> str:
    return name.rpartition(".")[2]


def _list_suffixes(name: str) -> list[str]:
    return [name[len(prefix) :] for prefix in iter_prefixes(name)] if name else []


def _may_be_codes(name: str, data: LazyTensor) -> bool:
    return data.size > 1 and len(data.shape) > 0 and not _DATA_NAME.search(name)


def _is_vector(data: LazyTensor) -> bool:
    return data.size == max(data.shape)


def _remove_zero_points(tensors: Mapping[str, LazyTensor], candidates: Sequence[str]) -> list[str]:
    """Remove the vectors with a larger sibling, and the candidates that have a scale's shape near a larger one."""
    if not candidates:
        return []
    max_size_in: Counter[str] = Counter()
    max_size_under: Counter[str] = Counter()
    for name in candidates:
        size = tensors[name].size
        max_size_in[_get_parent_prefix(name)] = max(max_size_in[_get_parent_prefix(name)], size)
        for prefix in iter_prefixes(name):
            max_size_under[prefix] = max(max_size_under[prefix], size)
    scale_shapes = {
        (_get_parent_prefix(name), data.shape)
        for name, data in tensors.items()
        if data.dtype.bits > 8 and data.dtype.is_inexact and _get_last_segment(name) != "weight"
    }

    def is_zero_point(name: str) -> bool:
        data = tensors[name]
        prefix = _get_parent_prefix(name)
        if (prefix, data.shape) in scale_shapes:
            return data.size < max_size_under[_get_parent_prefix(prefix[:-1])]
        return _is_vector(data) and data.size < max_size_in[prefix]

    return [name for name in candidates if not is_zero_point(name)]


def _get_sorted_neighbors(sorted_names: Sequence[str], name: str) -> Sequence[str]:
    """Return the names that sort nearest to `name`. The limit keeps a flat container of matrices linear in time."""
    index = bisect.bisect(sorted_names, name)
    return sorted_names[max(0, index - _NEIGHBOR_COUNT) : index + _NEIGHBOR_COUNT]


def _is_valid_scale_shape(scales: LazyTensor, codes: LazyTensor) -> bool:
    """Whether `scales` could have one element for each row, column, group or block of `codes`."""
    if codes.size * _MAX_CODES_PER_BYTE % max(1, scales.size) == 0:
        return True
    is_same_rank = len(scales.shape) == len(codes.shape)
    return is_same_rank and all(count <= size for count, size in zip(scales.shape, codes.shape, strict=True))


def _select_most_similar_names(name: str, candidates: list[str]) -> list[str]:
    """Return the candidates whose names are most similar to `name`, as `w1_q` is to `w1_s`."""
    if len(candidates) == 1:
        return candidates
    scores = {candidate: _compute_name_similarity(name, candidate) for candidate in candidates}
    best_score = max(scores.values())
    return [candidate for candidate, score in scores.items() if score == best_score]


def _compute_name_similarity(first_name: str, second_name: str) -> int:
    """Count the characters that the last segments of two names share at their start and at their end."""
    first = _get_last_segment(first_name)
    second = _get_last_segment(second_name)
    return _get_common_prefix_length(first, second) + _get_common_prefix_length(first[::-1], second[::-1])


def _get_common_prefix_length(first: str, second: str) -> int:
    mismatches = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(mismatches, min(len(first), len(second)))


def _read_sample(data: LazyTensor) -> Array | None:
    """Read the first elements of `data`. Return None for a meta tensor, or an opaque or complex dtype."""
    if data.dtype.kind in ("opaque", "complex") or getattr(data.tensor, "is_meta", False):
        return None
    return data.read(0, min(data.size, _SAMPLE_SIZE)).astype(np.float64)


def _is_mask(data: LazyTensor) -> bool:
    sample = _read_sample(data) if data.dtype.kind == "int" else None
    return sample is not None and np.unique(sample[sample != 0]).size <= 1


def _has_one_sign(data: LazyTensor) -> bool:
    """Whether sampled values share a sign, as scales and their logarithms do and trained weights do not."""
    if data.dtype.kind == "opaque":
        return True
    sample = _read_sample(data) if data.dtype.is_inexact or data.dtype.bits == 8 else None
    if sample is None or data.dtype.kind == "bool":
        return False
    return 2 * int(np.count_nonzero(sample)) > sample.size and bool((sample >= 0).all() or (sample <= 0).all())
