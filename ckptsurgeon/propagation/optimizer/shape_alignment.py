"""Aligns an optimizer's unnamed parameters with a model's weights by shape.

Each parameter group is assumed to be in the model's order. Weights may be skipped, since some are frozen or are
buffers. Any remaining ambiguity is part of the result: this module does not guess.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from ckptsurgeon.names.layers import parse_layer
from ckptsurgeon.tensors.lazy import Shape

type ParameterRef = tuple[int, int]
"""Identifies an optimizer's parameter by the index of its group and its index in that group."""

type _GroupShapes = Sequence[Sequence[Shape | None]]
type _WeightsByShape = Mapping[Shape | None, Sequence[int]]  # the key None has all weight indices
type _WeightRanges = dict[ParameterRef, tuple[int, int]]  # the first and the last possible weight index

_MAX_ITERATIONS = 20  # stopping early only increases the ambiguity


class Cluster(NamedTuple):
    """Weights that cannot be distinguished, and the optimizer's parameters that belong to some of them."""

    weight_indices: Sequence[int]
    refs: Sequence[ParameterRef] = ()
    shapeless_refs: Sequence[ParameterRef] = ()  # their state has no shape; they may also belong to these weights

    @property
    def is_exact(self) -> bool:
        return len(self.weight_indices) == len(self.refs) == 1

    @property
    def has_single_group(self) -> bool:
        return len({group_index for group_index, _ in self.refs}) == 1


def align_parameters_by_shape(
    group_shapes: _GroupShapes, weight_shapes: Sequence[Shape], unordered_names: Sequence[str] | None
) -> list[Cluster] | None:
    """Return the clusters, or None if no alignment exists. The optimizer does not train a weight that is in no cluster.

    Args:
        group_shapes: For each group, the shape of each parameter, or None where the state does not show it.
        weight_shapes: The shape of each of the model's weights.
        unordered_names: The names of the weights if they may not be in the model's order, otherwise None. Numbered
            layers are still assumed to be in ascending order.
    """
    weight_count = len(weight_shapes)
    weights_by_shape: dict[Shape | None, list[int]] = defaultdict(list, {None: list(range(weight_count))})
    for weight_index, shape in enumerate(weight_shapes):
        weights_by_shape[shape].append(weight_index)
    if not _has_enough_weights(group_shapes, weights_by_shape):
        return None

    ranges: _WeightRanges | None
    if unordered_names is None:
        ranges = _find_weight_ranges(group_shapes, weights_by_shape)
    else:
        ranges = {
            (group_index, index): (0, weight_count)
            for group_index, shapes in enumerate(group_shapes)
            for index in range(len(shapes))
        }
    if ranges is None:
        return None
    return _ClusterBuilder(group_shapes, weights_by_shape, ranges).build_clusters(weight_shapes, unordered_names)


def _has_enough_weights(group_shapes: _GroupShapes, weights_by_shape: _WeightsByShape) -> bool:
    required_counts = Counter(shape for shapes in group_shapes for shape in shapes)
    if required_counts.total() > len(weights_by_shape[None]):
        return False
    return all(count <= len(weights_by_shape[shape]) for shape, count in required_counts.items())


def _find_weight_ranges(group_shapes: _GroupShapes, weights_by_shape: _WeightsByShape) -> _WeightRanges | None:
    """Narrow each parameter's range of weights. A weight that one group must have is excluded from the others."""
    groups_by_weight: dict[int, int] = {}
    ranges: _WeightRanges = {}
    for _ in range(_MAX_ITERATIONS):
        assigned_count = len(groups_by_weight)
        for group_index, shapes in enumerate(group_shapes):
            candidates = [weights_by_shape[shape] for shape in shapes]
            earliest = _match_weights_greedily(candidates, 1, groups_by_weight, group_index)
            latest = _match_weights_greedily(candidates[::-1], -1, groups_by_weight, group_index)
            if earliest is None or latest is None:
                return None
            for index, (first, last) in enumerate(zip(earliest, reversed(latest), strict=True)):
                ranges[group_index, index] = (first, last)
                if first == last:
                    groups_by_weight[first] = group_index
        if len(groups_by_weight) == assigned_count:
            break
    return ranges


def _match_weights_greedily(
    candidates: Sequence[Sequence[int]], direction: int, groups_by_weight: Mapping[int, int], group_index: int
) -> list[int] | None:
    """From each sorted list in `candidates`, pick the nearest weight beyond the previous match.

    `direction` is 1 to search forwards and -1 to search backwards. Weights of other groups than `group_index` are
    skipped. Returns None if a list is exhausted.
    """
    matches: list[int] = []
    for weights in candidates:
        if direction > 0:
            index = bisect_right(weights, matches[-1]) if matches else 0
        else:
            index = (bisect_left(weights, matches[-1]) if matches else len(weights)) - 1
        while 0 <= index < len(weights) and groups_by_weight.get(weights[index], group_index) != group_index:
            index += direction
        if not 0 <= index < len(weights):
            return None
        matches.append(weights[index])
    return matches


class _ClusterBuilder:
    """Turns the range of each parameter into clusters: one for each exact match, and the remainder by shape."""

    def __init__(self, group_shapes: _GroupShapes, weights_by_shape: _WeightsByShape, ranges: _WeightRanges) -> None:
        self._weights_by_shape = weights_by_shape
        self._ranges = ranges
        self._exact_refs: dict[int, ParameterRef] = {}
        self._ambiguous_refs: dict[Shape | None, list[ParameterRef]] = defaultdict(list)
        for ref, (first, last) in ranges.items():
            if first == last:
                self._exact_refs[first] = ref
            else:
                group_index, index = ref
                self._ambiguous_refs[group_shapes[group_index][index]].append(ref)

    def build_clusters(
        self, weight_shapes: Sequence[Shape], unordered_names: Sequence[str] | None
    ) -> list[Cluster] | None:
        clusters = [Cluster([weight_index], [ref]) for weight_index, ref in self._exact_refs.items()]
        shapeless_refs = self._ambiguous_refs[None]
        all_shapeless_candidates = self._find_unmatched_weights(None)
        for shape in dict.fromkeys(weight_shapes):
            refs = self._ambiguous_refs[shape]
            candidates = self._find_unmatched_weights(shape)
            if len(candidates) < len(refs):
                return None
            shapeless_candidates = all_shapeless_candidates.intersection(self._weights_by_shape[shape])
            if len(candidates) > len(refs) and shapeless_candidates:
                clusters.append(Cluster(sorted(candidates | shapeless_candidates), refs, shapeless_refs))
                continue
            # No shapeless parameter can belong to one of `candidates`.
            cluster = Cluster(sorted(candidates), refs)
            clusters += _split_cluster_by_layer(cluster, unordered_names) if unordered_names else [cluster]
            clusters.append(Cluster(sorted(shapeless_candidates - candidates), (), shapeless_refs))
        return [cluster for cluster in clusters if cluster.weight_indices]

    def _find_unmatched_weights(self, shape: Shape | None) -> set[int]:
        """Find the unmatched weights within the combined range of the ambiguous parameters of `shape`."""
        bounds = [bound for ref in self._ambiguous_refs[shape] for bound in self._ranges[ref]]
        first = min(bounds, default=0)
        last = max(bounds, default=-1)
        weights = self._weights_by_shape[shape]
        return {index for index in weights if first <= index <= last and index not in self._exact_refs}


def _split_cluster_by_layer(cluster: Cluster, names: Sequence[str]) -> list[Cluster]:
    """Split `cluster` into one for each layer, if it pairs one list of layers completely with one group."""
    if len(cluster.weight_indices) != len(cluster.refs) or not cluster.has_single_group:
        return [cluster]
    layers = {index: parse_layer(names[index]) or ("", -1) for index in cluster.weight_indices}
    if len({(prefix, number < 0) for prefix, number in layers.values()}) > 1:
        return [cluster]
    remaining_refs = iter(cluster.refs)
    clusters = []
    for _, layer_weights in groupby(sorted(layers, key=layers.__getitem__), layers.__getitem__):
        weight_indices = list(layer_weights)
        clusters.append(Cluster(weight_indices, list(islice(remaining_refs, len(weight_indices)))))
    return clusters
