"""Each layer's norm, step size and non-finite values at each checkpoint of a run."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched, chain
from typing import NamedTuple

import numpy as np

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.roles import Role
from ckptsurgeon.contents.run import Run
from ckptsurgeon.edits.dequantization.sources import decode_packed_weights
from ckptsurgeon.edits.selection import get_numeric_tensors, without_training_state
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats.snapshot.record_reader import share_base_chunks
from ckptsurgeon.names.conventions import BUFFER_NAMES
from ckptsurgeon.names.segments import get_natural_sort_key
from ckptsurgeon.names.selectors import Selector
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.checksums import validate_readable
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, LazyTensor, read_through_buffer
from ckptsurgeon.tensors.threads import map_chunks
from ckptsurgeon.views.statistics import as_real_values, compute_dot_product

# This many checkpoints are open at once. A chunk is read from each in turn, so only a batch's last one is read twice.
_BATCH_SIZE = 12
_LOCAL_CHUNK_ELEMENTS = CHUNK_ELEMENTS // 4  # so that two versions of a chunk fit in the L2 cache
_NORM_SQUARED, _STEP_SQUARED, _NAN_COUNT, _INF_COUNT = range(4)  # the columns of a chunk's sums
_COLUMN_COUNT = 4


@dataclass(frozen=True)
class LayerSeries:
    """Arrays with a row for each layer and a column for each checkpoint. An undefined value is NaN."""

    layers: Sequence[str]
    norms: Array
    step_sizes: Array  # the distance from the layer's previous version
    nan_counts: Array
    inf_counts: Array  # only those that were finite in the previous version, since a mask may contain -inf

    @cached_property
    def previous_norms(self) -> Array:
        """The last defined norm before each checkpoint."""
        norms = np.full_like(self.norms, np.nan)
        for column in range(1, norms.shape[1]):
            newest = self.norms[:, column - 1]
            norms[:, column] = np.where(np.isnan(newest), norms[:, column - 1], newest)
        return norms

    @cached_property
    def relative_steps(self) -> Array:
        """The step sizes divided by the larger of the norms before and after, which is defined for a zero layer too."""
        with np.errstate(all="ignore"):
            ratios: Array = self.step_sizes / np.fmax(self.norms, self.previous_norms)
        ratios[self.step_sizes == 0] = 0
        return ratios

    @cached_property
    def is_non_finite(self) -> Array:
        result: Array = self.nan_counts + self.inf_counts > 0
        return result

    @cached_property
    def is_present(self) -> Array:
        result: Array = ~np.isnan(self.norms) | self.is_non_finite
        return result

    def combine_rows(self, labels: Sequence[str], groups: Sequence[list[int]]) -> LayerSeries:
        """Return a series with a row for each of `groups`, which are lists of row indices."""
        sums = np.stack([self.norms**2, self.step_sizes**2, self.nan_counts, self.inf_counts], axis=-1)
        return _build_series(labels, [_sum_defined(sums[group]) for group in groups])


class _TensorVersion(NamedTuple):
    column: int  # the index of its checkpoint in the run
    data: LazyTensor


class _TensorSelector:
    """Selects the tensors to measure. Checkpoints with the same names share one selection."""

    def __init__(self, only: Selector | None, exclude: Selector | None) -> None:
        self._only = only
        self._exclude = exclude
        self._first_index: Index | None = None
        self._known_names: set[str] = set()
        self.is_weight: dict[str, bool] = {}  # of each selected name; other tensors are only checked for NaN and inf

    def select_tensors(self, index: Index) -> dict[str, LazyTensor]:
        if not self._known_names.issuperset(index.tensors):
            self._add_names(index)
        tensors = get_numeric_tensors(index)
        selected = {name: tensors[name] for name in self.is_weight if name in tensors}
        return {name: data for name, data in selected.items() if data.dtype.is_inexact}

    def _add_names(self, index: Index) -> None:
        if self._first_index is None:
            self._first_index = index
        elif self._known_names.isdisjoint(index.tensors):
            raise SurgeryError(
                f"{index.label} has no tensor name in common with {self._first_index.label}.",
                "Pass the checkpoints of one run. If only a prefix differs, rename it first.",
            )
        else:  # a selector need not match in a partial snapshot
            index = replace(index, entries={**self._first_index.entries, **index.entries})
        selection = without_training_state(index, index.names.select_names(self._only, self._exclude))
        names = [name for name in selection.selected if name in index.tensors and name not in self._known_names]
        if "safetensors" in index.format:  # which stores the names in alphabetical order
            names.sort(key=get_natural_sort_key)
        ties = index.find_ties(names)
        for name in names:
            if not any(alias in self.is_weight for alias in ties.get_group(name)):
                # A scalar may be a loss or a counter, which changes by any amount.
                self.is_weight[name] = index.roles[name] is not Role.BUFFER and index.shapes[name] != ()
        self._known_names.update(index.tensors)


def measure_run(run: Run, only: Selector | None, exclude: Selector | None) -> LayerSeries:
    selector = _TensorSelector(only, exclude)
    sums_by_name: dict[str, Array] = defaultdict(lambda: np.full((len(run.checkpoints), _COLUMN_COUNT), np.nan))
    latest_versions: dict[str, _TensorVersion] = {}
    for columns in batched(range(len(run.checkpoints)), _BATCH_SIZE, strict=False):
        versions_by_name = defaultdict(list)
        for column in columns:
            index = decode_packed_weights(run.checkpoints[column].open_index())
            for name, data in selector.select_tensors(index).items():
                versions_by_name[name].append(_TensorVersion(column, data))
        sequences = []
        for name, versions in versions_by_name.items():
            earlier_versions = [latest_versions[name]] if name in latest_versions else []
            sequences += [(name, sequence) for sequence in _split_by_shape(earlier_versions + versions)]
            latest_versions[name] = versions[-1]
        for (name, sequence), sums in zip(sequences, _measure_sequences([pair[1] for pair in sequences]), strict=True):
            for version, version_sums in zip(sequence, sums, strict=True):
                if version.column in columns:
                    sums_by_name[name][version.column] = version_sums
    if not sums_by_name:
        raise SurgeryError(f"There is no floating-point tensor in the selected part of {run.label}.")
    return _combine_layers(sums_by_name, selector.is_weight)


def _split_by_shape(versions: Sequence[_TensorVersion]) -> Iterator[Sequence[_TensorVersion]]:
    """Yield the stretches of `versions` that can be subtracted from each other. A resized tensor starts a new one."""
    layouts = [(version.data.shape, version.data.dtype.kind) for version in versions]
    start = 0
    for stop in range(1, len(versions) + 1):
        if stop == len(versions) or layouts[stop] != layouts[start]:
            yield versions[start:stop]
            start = stop


def _measure_sequences(sequences: Sequence[Sequence[_TensorVersion]]) -> list[Array]:
    """Return, for each sequence of one tensor's versions, a row of sums for each version."""
    groups = [[version.data for version in sequence] for sequence in sequences]
    validate_readable(chain(*groups), undoable=True)
    chunk_size = CHUNK_ELEMENTS if any(group[-1].is_remote for group in groups) else _LOCAL_CHUNK_ELEMENTS
    sums_by_group = map_chunks(groups, partial(_measure_chunk, groups), chunk_size=chunk_size)
    totals = []
    for group, chunk_sums in zip(groups, sums_by_group, strict=True):
        total = sum(chunk_sums, np.zeros((len(group), _COLUMN_COUNT)))
        total[0, _STEP_SQUARED] = np.nan
        totals.append(total)
    return totals


@np.errstate(all="ignore")
@share_base_chunks()
def _measure_chunk(groups: Sequence[Sequence[LazyTensor]], group_index: int, start: int, stop: int) -> Array:
    sums = np.zeros((len(groups[group_index]), _COLUMN_COUNT))
    previous_values = None
    previous_mask = None  # where the previous version is not finite, or None if it is finite everywhere
    for version_sums, data in zip(sums, groups[group_index], strict=True):
        values = as_real_values(read_through_buffer(data, start, stop), data.dtype)  # a copy, overwritten below
        norm_squared = compute_dot_product(values, values)
        mask = None
        if not math.isfinite(norm_squared):
            mask = ~np.isfinite(values)
            version_sums[_NAN_COUNT] = np.count_nonzero(np.isnan(values))
            if previous_values is not None:
                is_new = np.isinf(values) if previous_mask is None else np.isinf(values) & ~previous_mask
                version_sums[_INF_COUNT] = np.count_nonzero(is_new)
            values = np.where(mask, 0, values)
            norm_squared = compute_dot_product(values, values)
        version_sums[_NORM_SQUARED] = norm_squared
        if previous_values is not None:
            difference = np.subtract(values, previous_values, out=previous_values)
            if previous_mask is not None:
                difference[previous_mask] = 0
            version_sums[_STEP_SQUARED] = compute_dot_product(difference, difference)
        previous_values = values
        previous_mask = mask
    return sums


def _get_layer_name(name: str) -> str:
    """Return the module of a weight, a bias or a buffer. Any other tensor, such as `cls_token`, is its own layer."""
    module, _, leaf = name.rpartition(".")
    return module if module and (leaf in ("weight", "bias") or leaf in BUFFER_NAMES) else name


def _combine_layers(sums_by_name: Mapping[str, Array], is_weight: Mapping[str, bool]) -> LayerSeries:
    names_by_layer = defaultdict(list)
    for name in is_weight:
        if name in sums_by_name:
            names_by_layer[_get_layer_name(name)].append(name)
    has_weights = any(is_weight[name] for name in sums_by_name)
    totals = []
    for names in names_by_layer.values():
        total = _sum_defined([sums_by_name[name] for name in names])
        measured_sums = [sums_by_name[name] for name in names if is_weight[name] or not has_weights]
        total[:, :_NAN_COUNT] = _sum_defined(measured_sums)[:, :_NAN_COUNT] if measured_sums else np.nan
        totals.append(total)
    return _build_series(list(names_by_layer), totals)


def _build_series(layers: Sequence[str], sums_by_layer: Sequence[Array]) -> LayerSeries:
    norms_squared, steps_squared, nan_counts, inf_counts = np.moveaxis(np.array(sums_by_layer), -1, 0)
    is_non_finite = nan_counts + inf_counts > 0
    return LayerSeries(
        layers,
        np.where(is_non_finite, np.nan, np.sqrt(norms_squared)),
        np.where(is_non_finite, np.nan, np.sqrt(steps_squared)),
        np.nan_to_num(nan_counts).astype(int),
        np.nan_to_num(inf_counts).astype(int),
    )


def _sum_defined(arrays: Sequence[Array] | Array) -> Array:
    """Return the elementwise sum of the values that are not NaN, or NaN where there is none."""
    stacked = np.asarray(arrays)
    total: Array = np.nansum(stacked, axis=0)
    total[np.isnan(stacked).all(axis=0)] = np.nan
    return total
