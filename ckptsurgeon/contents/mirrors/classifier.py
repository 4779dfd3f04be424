"""Distinguishes a copy of the weights from optimizer-like state and from an independent model of the same shape."""

from collections.abc import Collection, Sequence
from functools import cache, cached_property

import numpy as np

from ckptsurgeon.contents.components import get_component_index, list_components
from ckptsurgeon.contents.container_lookup import find_container_prefix
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.mirrors import samples
from ckptsurgeon.contents.mirrors.by_name import list_names_below
from ckptsurgeon.contents.mirrors.mirror import Mirror, Relation, is_sibling_module, shares_container
from ckptsurgeon.contents.mirrors.samples import Correlation, SamplePair
from ckptsurgeon.contents.roles import TRAINING_ROLES
from ckptsurgeon.names.segments import is_number
from ckptsurgeon.tensors.byte_sources import Array

_MAX_SAMPLED_PAIRS = 12

# Independently initialized networks remain uncorrelated in training, since their unit orders are unrelated.
_NOISE_CORRELATION = 0.15
_COPY_CORRELATION = 0.5
_MAX_CHANCE_CORRELATION = 0.7  # what a tiny sample of independent values may reach
_CHANCE_Z_SCORE = 3
_COPY_Z_SCORE = 5
_RELIABLE_SAMPLE_SIZE = 64

# Two models of one architecture have weights of similar magnitude and rank.
_STATE_SCALE_RATIO = 0.1
_MAX_MODEL_SCALE_RATIO = 4
_MIN_MODEL_RANK_RATIO = 0.6


class MirrorClassifier:
    """Classifies the mirrors of one opened checkpoint. It reads each sample at most once."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._read_sample = cache(self._read_uncached_sample)

    def classify_mirror(self, mirror: Mirror) -> Relation:
        if mirror.parent_mirror is not None:
            is_independent = self.classify_mirror(mirror.parent_mirror) is Relation.INDEPENDENT
            return Relation.INDEPENDENT if is_independent else Relation.STATE
        pairs = self._select_sampled_pairs(mirror)
        if not pairs:
            return Relation.INDEPENDENT
        if not mirror.is_aligned:  # its pairs are tentative, which matters for a copy and not for state
            return (
                Relation.UNDECIDED
                if self._classify_pairs_by_value(pairs)
                else self._classify_uncorrelated_mirror(mirror, pairs)
            )
        if shares_container(self._index, mirror):
            return self._classify_mirror_in_container(mirror, pairs)
        if self._has_configs(mirror) and not self._includes_all_matrices_of_both_models(mirror):
            return Relation.INDEPENDENT  # such as a ControlNet, which starts as a copy of a part of its UNet
        relation = self._classify_pairs_by_value(pairs) or self._classify_uncorrelated_mirror(mirror, pairs)
        if relation is Relation.COPY and not self._includes_all_mirror_matrices(mirror):
            return Relation.UNDECIDED
        return relation

    def has_state_structure(self, mirror: Mirror) -> bool:
        """Whether `mirror` is a list, has a dict per weight, or is outside a state_dict while its source is in one."""
        source, name = next(iter(mirror.pairs.items()))
        if mirror.pattern is None or mirror.pattern.suffix:
            return True
        return self._is_state_dict_entry(source) and not self._is_state_dict_entry(name)

    def _classify_mirror_in_container(self, mirror: Mirror, pairs: Sequence[tuple[str, str]]) -> Relation:
        """Classify a `mirror` in its source's container, with stricter criteria: submodules often have equal shapes."""
        has_config = self._has_configs(mirror)
        is_sibling = is_sibling_module(self._index, mirror)
        is_complete = not is_sibling and self._includes_all_matrices_of_both_models(mirror)
        if has_config and not is_complete:
            return Relation.INDEPENDENT
        pairs = self._select_informative_pairs(pairs, includes_ties=is_complete and not has_config)
        if not pairs:
            return Relation.INDEPENDENT
        relation = self._classify_pairs_by_value(pairs)
        if relation is None:
            may_be_state = is_complete and not has_config and not self._is_state_dict_entry(pairs[0][1])
            return self._classify_uncorrelated_mirror(mirror, pairs) if may_be_state else Relation.INDEPENDENT
        if is_sibling:
            return Relation.INDEPENDENT if relation is Relation.UNDECIDED else relation
        return relation if is_complete and not has_config else Relation.UNDECIDED

    def _select_informative_pairs(self, pairs: Sequence[tuple[str, str]], includes_ties: bool) -> list[tuple[str, str]]:
        """Select the matrices from `pairs`. The result is empty if all their sources are constant."""
        matrix_pairs = [pair for pair in pairs if len(self._index.shapes[pair[0]]) > 1]
        if not includes_ties:
            matrix_pairs = [pair for pair in matrix_pairs if not self._index.are_tied(*pair)]
        is_constant = all(samples.is_constant_sample(self._read_sample(source)) for source, _ in matrix_pairs)
        return [] if is_constant else matrix_pairs

    def _classify_pairs_by_value(self, pairs: Sequence[tuple[str, str]]) -> Relation | None:
        """Classify `pairs` as COPY, MASTER or UNDECIDED by value. Returns None if they are uncorrelated."""
        if all(self._is_rounded_copy(source, name) for source, name in pairs):
            is_wider = any(
                self._get_dtype_bit_width(name) > self._get_dtype_bit_width(source) for source, name in pairs
            )
            return Relation.MASTER if is_wider else Relation.COPY
        correlations = samples.compute_correlations(self._read_samples(pairs))
        if not correlations:
            return None
        typical = samples.combine_correlations(correlations)
        if _is_negligible_correlation(typical):
            return None
        has_own_layer = any(
            correlation.sample_size >= _RELIABLE_SAMPLE_SIZE and correlation.coefficient < _NOISE_CORRELATION
            for correlation in correlations
        )
        is_copy = typical.coefficient >= _COPY_CORRELATION and typical.z_score >= _COPY_Z_SCORE
        return Relation.COPY if is_copy and not has_own_layer else Relation.UNDECIDED

    def _classify_uncorrelated_mirror(self, mirror: Mirror, pairs: Sequence[tuple[str, str]]) -> Relation:
        source, name = pairs[0]
        if _are_items_of_one_list(find_container_prefix(self._index, source), find_container_prefix(self._index, name)):
            return Relation.INDEPENDENT
        sample_pairs = self._read_samples(pairs)
        scale_ratios = samples.compute_scale_ratios(sample_pairs) or [1.0]
        is_state_like = _is_only_mirror_unsigned(sample_pairs) or max(scale_ratios) < _STATE_SCALE_RATIO
        scale_ratio = sorted(scale_ratios)[len(scale_ratios) // 2]
        if self._is_state_dict_entry(name):
            # An average that lags far behind growing weights is uncorrelated too, but has another scale.
            has_model_scale = 1 / _MAX_MODEL_SCALE_RATIO <= scale_ratio <= _MAX_MODEL_SCALE_RATIO
            return Relation.INDEPENDENT if has_model_scale and not is_state_like else Relation.UNDECIDED
        is_per_weight_entry = mirror.pattern is not None and mirror.pattern.suffix.startswith(".")
        if is_state_like or is_per_weight_entry:
            return Relation.STATE
        if scale_ratio < 1 / _MAX_MODEL_SCALE_RATIO or self._is_state_dict_entry(source):
            return Relation.PROBABLE_STATE
        if samples.compute_rank_ratio(sample_pairs) < _MIN_MODEL_RANK_RATIO:
            return Relation.PROBABLE_STATE
        if mirror.pattern is None:  # a model is rarely saved as a list
            return Relation.PROBABLE_STATE
        return Relation.UNDECIDED if scale_ratio > _MAX_MODEL_SCALE_RATIO else Relation.INDEPENDENT

    def _select_sampled_pairs(self, mirror: Mirror) -> list[tuple[str, str]]:
        """Select evenly spaced pairs of `mirror`. Matrices are preferred, as independent models have similar norms."""
        tensors = self._index.tensors
        first_sources: dict[str, str] = {}
        for source, name in mirror.pairs.items():
            first_sources.setdefault(name, source)
        pairs = [
            (source, name)
            for name, source in first_sources.items()
            if tensors[source].data.dtype.is_inexact
            and tensors[name].data.dtype.kind != "opaque"
            and tensors[source].data.size > 1
        ]
        pairs = [pair for pair in pairs if len(tensors[pair[0]].data.shape) > 1] or pairs
        offsets = np.linspace(0, len(pairs) - 1, min(len(pairs), _MAX_SAMPLED_PAIRS)).round()
        return [pairs[int(offset)] for offset in offsets]

    def _read_uncached_sample(self, name: str) -> Array:
        return samples.read_sample(self._index.tensors[name].data)

    def _read_samples(self, pairs: Sequence[tuple[str, str]]) -> list[SamplePair]:
        return [SamplePair(self._read_sample(source), self._read_sample(name)) for source, name in pairs]

    def _get_dtype_bit_width(self, name: str) -> int:
        return self._index.tensors[name].data.dtype.bits

    def _is_rounded_copy(self, source: str, name: str) -> bool:
        dtype = self._index.tensors[source].data.dtype
        with np.errstate(all="ignore"):
            rounded = self._read_sample(name).astype(dtype.numpy)
        return bool((rounded == self._read_sample(source).astype(dtype.numpy)).all())

    def _is_state_dict_entry(self, name: str) -> bool:
        """Whether `name` was saved by a module, as indicated by a pickled module, a config or `_metadata`."""
        index = self._index
        container = find_container_prefix(index, name)
        if index.layout and container in index.layout.containers and index.layout.containers[container].is_module:
            return True
        return container in index.module_versions or container in self._configured_prefixes

    @cached_property
    def _configured_prefixes(self) -> Collection[str]:
        index = self._index
        if index.config is None or (index.directory and not index.directory.is_pretrained):
            return ()
        return {part.prefix for part in list_components(index) if get_component_index(index, part.prefix).config}

    def _has_configs(self, mirror: Mirror) -> bool:
        first_pair = next(iter(mirror.pairs.items()))
        return all(find_container_prefix(self._index, name) in self._configured_prefixes for name in first_pair)

    def _includes_all_mirror_matrices(self, mirror: Mirror) -> bool:
        """Whether `mirror` includes all matrices of its model. A critic that copies only the actor's trunk fails."""
        if mirror.pattern is None or mirror.pattern.suffix:
            return True
        return self._includes_all_matrices_below_prefix(mirror.pattern.prefix, set(mirror.pairs.values()), mirror.pairs)

    def _includes_all_matrices_of_both_models(self, mirror: Mirror) -> bool:
        if mirror.pattern is None or mirror.pattern.suffix:
            return True
        covers_sources = self._includes_all_matrices_below_prefix(
            mirror.source_prefix, mirror.pairs, set(mirror.pairs.values())
        )
        return self._includes_all_mirror_matrices(mirror) and covers_sources

    def _includes_all_matrices_below_prefix(
        self, prefix: str, names: Collection[str], other_side: Collection[str]
    ) -> bool:
        """Whether `names` and `other_side` include all matrices below `prefix` in one container, except mirrors."""
        container = find_container_prefix(self._index, next(iter(names)))
        relative_names = tuple(f".{name.removeprefix(prefix)}" for name in names)
        return all(
            name in names
            or name in other_side
            or find_container_prefix(self._index, name) != container
            or (not prefix and name.endswith(relative_names))
            for name in list_names_below(self._sorted_matrices, prefix)
        )

    @cached_property
    def _sorted_matrices(self) -> list[str]:
        index = self._index
        return sorted(
            name
            for name, entry in index.tensors.items()
            if len(entry.data.shape) > 1 and entry.data.dtype.is_inexact and index.roles[name] not in TRAINING_ROLES
        )


def _is_negligible_correlation(correlation: Correlation) -> bool:
    is_chance = correlation.coefficient < _MAX_CHANCE_CORRELATION and correlation.z_score < _CHANCE_Z_SCORE
    return correlation.coefficient < _NOISE_CORRELATION or is_chance


def _is_only_mirror_unsigned(pairs: Sequence[SamplePair]) -> bool:
    """Return whether only the source samples in `pairs` have negative values, as with a second moment."""
    return all(pair.mirror.min() >= 0 for pair in pairs) and not all(pair.source.min() >= 0 for pair in pairs)


def _are_items_of_one_list(first_prefix: str, second_prefix: str) -> bool:
    first_parent, _, first_key = first_prefix[:-1].rpartition(".")
    second_parent, _, second_key = second_prefix[:-1].rpartition(".")
    return first_parent == second_parent and first_key != second_key and is_number(first_key) and is_number(second_key)
