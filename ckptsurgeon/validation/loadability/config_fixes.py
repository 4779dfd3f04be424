"""Finds the config values that describe a checkpoint after manual edits of its tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import batched, islice
from typing import Any

from ckptsurgeon.contents.config.architecture import Architecture, build_variant
from ckptsurgeon.contents.config.axes import Axis, NonlinearAxisError, TensorDim, measure_axis
from ckptsurgeon.contents.config.axis_keys import HEAD_COUNT_KEY, AxisKind, ModelSettings
from ckptsurgeon.contents.config.keys import find_module_counts, flatten_settings, is_size_key, is_token_id_key
from ckptsurgeon.contents.config.mismatches import Mismatch
from ckptsurgeon.contents.config.updates import get_written_key, with_settings
from ckptsurgeon.names.layers import find_layer_numbers
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.propagation.config.index_tracing import trace_indices
from ckptsurgeon.propagation.config.model_edit import ModelEdit
from ckptsurgeon.validation.loadability.forward_pass import find_forward_error

type ConfigFix = dict[str, Any]
type MismatchFinder = Callable[[Architecture], list[Mismatch]]

# A build's duration is proportional to the tensor count, so fewer keys are tried for a larger checkpoint.
_MIN_TRIALS = 4
_MAX_TRIALS = 32
_MAX_TENSORS_IN_ALL_TRIALS = 50_000


class ConfigFixer:
    """Finds fixes for the config of `edit`, whose model is `architecture`. It changes no key that the user set."""

    def __init__(self, edit: ModelEdit, architecture: Architecture) -> None:
        self._edit = edit
        self._architecture = architecture
        self._settings = ModelSettings(edit.after, architecture)
        self._free_settings = {
            key: value
            for key, value in self._settings.values.items()
            if key not in edit.set_keys and not is_token_id_key(key) and "label" not in key
        }
        self._module_counts = find_module_counts({key: value or 0 for key, value in self._free_settings.items()})
        affordable_trials = _MAX_TENSORS_IN_ALL_TRIALS // max(len(edit.after.tensors), 1)
        self._trial_count = max(_MIN_TRIALS, min(_MAX_TRIALS, affordable_trials))

    def find_shape_fix(self, find_mismatches: MismatchFinder) -> ConfigFix:
        """Return config values for which `find_mismatches` is empty, or an empty dict."""
        mismatches = find_mismatches(self._architecture)
        fix = self._solve_axes(_collect_actual_sizes(mismatches, self._architecture.ties))
        fixed = build_variant(self._edit.after, fix)
        if fixed is None:
            return {}
        mismatches = find_mismatches(fixed)
        # Missing and surplus tensors belong to a count of layers or to a flag.
        has_absent_tensors = any(None in (mismatch.expected, mismatch.actual) for mismatch in mismatches)
        for setting in islice(self._iter_structure_settings(), self._trial_count if has_absent_tensors else 0):
            trial = build_variant(self._edit.after, setting | fix) if mismatches else None
            if trial is not None and set(find_mismatches(trial)) < set(mismatches):
                fix = setting | fix
                mismatches = find_mismatches(trial)
        return {} if mismatches else self._with_written_keys(fix)

    def find_forward_fix(self, previous: Architecture | None) -> ConfigFix:
        """Return one config value that makes the forward pass succeed, or an empty dict.

        It lowers a key to a setting that the edit reduced, as the number of experts bounds the number per token.
        """
        for fix in islice(self._iter_bounded_settings(), self._trial_count):
            trial = build_variant(self._edit.after, fix)
            is_same_shape = trial is not None and trial.shapes == self._architecture.shapes
            if trial and is_same_shape and not find_forward_error(self._edit.after, trial, previous):
                return self._with_written_keys(fix)
        return {}

    def _solve_axes(self, actual_sizes: Mapping[TensorDim, int]) -> ConfigFix:
        """Return the counts of the axes whose dimensions have `actual_sizes` instead of the model's sizes."""
        fix: ConfigFix = {}
        unexplained = set(actual_sizes)
        for axis in self._iter_axes(actual_sizes) if actual_sizes else ():
            if unexplained.isdisjoint(axis.extents):
                continue
            sizes = {key: actual_sizes.get(key, self._architecture.shapes[key[0]][key[1]]) for key in axis.extents}
            counts = _solve_counts(axis, sizes)
            if counts is not None and (axis.keys.kind is not AxisKind.HEADS or self._has_whole_heads(axis)):
                fix |= axis.keys.build_settings(*counts)
                unexplained -= axis.extents.keys()
            if not unexplained:
                break
        return fix

    def _iter_axes(self, actual_sizes: Mapping[TensorDim, int]) -> Iterator[Axis]:
        """Yield the axes of the free settings, first those that are likely to size the dimensions in `actual_sizes`."""
        model_sizes = {self._architecture.shapes[name][dim] for name, dim in actual_sizes}

        def rank_key(key: str) -> tuple[bool, ...]:
            value = self._free_settings[key] or 0
            is_head_count = HEAD_COUNT_KEY.fullmatch(key.rpartition(".")[2]) is not None
            is_divisor = value > 1 and any(size % value == 0 for size in model_sizes)
            return value in model_sizes, is_divisor and is_head_count, is_divisor, is_size_key(key), not value

        keys = [
            key
            for key, value in self._free_settings.items()
            if (type(value) is int or value is None) and (key not in self._module_counts or "expert" in key)
        ]
        for key in sorted(keys, key=rank_key, reverse=True)[: self._trial_count]:
            axis_keys = self._settings.get_axis_keys(key)
            with suppress(NonlinearAxisError):
                axis = measure_axis(self._edit.after, self._architecture, axis_keys) if axis_keys else None
                yield from [axis] if axis else []

    def _has_whole_heads(self, axis: Axis) -> bool:
        """Whether the edit retained whole heads. Shapes do not distinguish fewer heads from narrower heads."""
        head_extents = {key: extent for key, extent in axis.extents.items() if not extent.group_rows}
        name, dim = min(head_extents, key=lambda key: (head_extents[key].unit_rows == 1, head_extents[key].unit_rows))
        head_size = head_extents[name, dim].unit_rows
        stored_names = self._architecture.find_stored_names(self._edit.after.shapes, [name])
        rows = trace_indices(self._edit, stored_names[0], dim) if len(stored_names) == 1 else None
        heads = batched(rows or (), head_size, strict=False)
        return all(len({None if row is None else row // head_size for row in head}) == 1 for head in heads)

    def _iter_structure_settings(self) -> Iterator[ConfigFix]:
        lengths = dict.fromkeys(map(len, find_layer_numbers(self._edit.after.tensors).values()))
        counts = self._module_counts
        yield from ({key: length} for length in lengths for key, count in counts.items() if count != length)
        yield from ({key: not value} for key, value in self._free_settings.items() if type(value) is bool)

    def _iter_bounded_settings(self) -> Iterator[ConfigFix]:
        old_settings = flatten_settings(self._edit.before.config or {})
        integers = {key: value for key, value in self._free_settings.items() if type(value) is int}
        for reduced_key, bound in flatten_settings(self._edit.after.config or {}).items():
            old_bound = old_settings.get(reduced_key)
            if type(bound) is int and type(old_bound) is int:
                yield from ({key: bound} for key, value in integers.items() if bound < value <= old_bound)

    def _with_written_keys(self, fix: ConfigFix) -> ConfigFix:
        """Return `fix` as the `set` command takes it. A section that the config lacks is set as a whole."""
        config = self._settings.config
        fixed_config = with_settings(config, fix)
        written = {get_written_key(config, key): value for key, value in fix.items()}
        new_sections = {key.partition(".")[0] for key in written if "." in key}.difference(config)
        existing = {key: value for key, value in written.items() if key.partition(".")[0] not in new_sections}
        return existing | {section: fixed_config[section] for section in new_sections}


def _collect_actual_sizes(mismatches: Sequence[Mismatch], ties: Ties) -> dict[TensorDim, int]:
    """Return the stored size of each dimension that differs from the model's. A file may omit names of `ties`."""
    return {
        (alias, dim): size
        for name, expected, actual in mismatches
        if expected and actual and len(expected) == len(actual)
        for dim, size in enumerate(actual)
        if size != expected[dim]
        for alias in ties.get_group(name)
    }


def _solve_counts(axis: Axis, sizes: Mapping[TensorDim, int]) -> tuple[int, int] | None:
    """Return the numbers of units and of groups for which the dimensions of `axis` have `sizes`, if there are any."""
    count = axis.count
    group_count = axis.keys.group_count
    # A dimension without groups determines the number of units, and any other then that of the groups.
    for key, extent in sorted(axis.extents.items(), key=lambda item: item[1].group_rows):
        variable_size = sizes[key] - extent.fixed_rows
        if extent.group_rows:
            group_count = (variable_size - extent.unit_rows * count) // extent.group_rows
        else:
            count = variable_size // extent.unit_rows
    is_solution = all(extent.compute_size(count, group_count) == sizes[key] for key, extent in axis.extents.items())
    return (count, group_count) if is_solution and min(count, group_count) > 0 else None
