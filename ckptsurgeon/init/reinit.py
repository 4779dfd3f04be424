"""The steps of a reinitialisation, shared by a live model, a file, and a file with its model."""

from collections.abc import Callable, Collection
from typing import Any

lazy from torch import nn

from ckptsurgeon.contents.changes import ValueChange
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.shapes.resize import RowFiller
from ckptsurgeon.edits.values.partial_update import PartialUpdate
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.init.assignment import Assignment, assign_schemes, build_empty_selection_error
from ckptsurgeon.init.schemes import Scheme, is_init_function, parse_scheme
from ckptsurgeon.init.seeds import Seed
from ckptsurgeon.init.targets.base import InitResult, ReinitTarget
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.selectors import Selector
from ckptsurgeon.numerics.casting import build_constant_tensor, cast_lazy_tensor
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
lazy from ckptsurgeon.init.constructors.factory import build_model, find_pretrained_names
lazy from ckptsurgeon.init.targets.file_with_model import FileWithModelTarget


def compute_initial_values(
    target: ReinitTarget, only: Selector | None, exclude: Selector | None, init: Any, seed: Seed
) -> InitResult:
    """Compute new values for the selected tensors of `target`, with a report.

    Nothing is written. Init code runs now, but most schemes sample their values only when those are read.
    """
    function = init if is_init_function(init) else None
    assignment = assign_schemes(target.destination, only, exclude, None if function else init)
    values, report = target.compute_model_values(assignment, seed, function)
    with pause_gc():
        for name, scheme in assignment.schemes.items():
            if scheme is not None and name not in values:
                values[name] = _apply_scheme(target, name, scheme, seed)
    _record_written_and_skipped_names(report, target.destination, assignment, values)
    return InitResult(values, report)


def _apply_scheme(target: ReinitTarget, name: str, scheme: Scheme, seed: Seed) -> LazyTensor:
    """Return the values of `scheme` for the tensor `name`. A random scheme sets padding rows to zero."""
    current = target.destination.tensors[name]
    data = scheme.generate_values(target.get_seed_name(name), current.dtype, current.shape, seed)
    padding_rows = target.get_padding_rows(name) if scheme.is_random else ()
    if not padding_rows:
        return data
    zeros = build_constant_tensor(0, current.dtype, current.shape, name)
    return PartialUpdate(rows=padding_rows).replace_rows(data, zeros, name)


def _record_written_and_skipped_names(
    report: Report, destination: Destination, assignment: Assignment, names: Collection[str]
) -> None:
    """Record `names` and their tied names as written, and the other selected names as skipped."""
    written = set(names)
    for name, group in destination.get_ties(names).items():
        if name in names:
            written.update(group)
    skipped = {name: reason for name, reason in (assignment.skipped | report.skipped).items() if name not in written}
    if not written:
        raise build_empty_selection_error(skipped)
    report.written = [name for name in destination.tensors if name in written]
    report.skipped = {name: reason for name, reason in skipped.items() if name not in destination.non_persistent}


def reinit_file(
    index: Index,
    only: Selector | None,
    exclude: Selector | None,
    init: Any,
    seed: Seed,
    *,
    model: nn.Module | None,
    factory: Callable[[], nn.Module] | None,
) -> Index:
    """Return a copy of `index` in which the selected tensors are reinitialised."""
    if model is not None and factory is not None:
        raise SurgeryError("Both model and factory were passed.", "Pass only factory, which builds the model.")
    target = ReinitTarget(index.as_destination())
    if factory is not None:
        model = build_model(factory, seed.get_value(), set())
        # If the factory returns meta or pretrained parameters, the model's init methods are run instead.
        is_meta = any(parameter.is_meta for parameter in model.parameters())
        has_initial_values = not is_meta and not find_pretrained_names(model)
        target = FileWithModelTarget(index, model, only, has_initial_values=has_initial_values)
    elif model is not None:
        target = FileWithModelTarget(index, model, only)
    values, report = compute_initial_values(target, only, exclude, init, seed)
    if seed.resolved_value is not None and not seed.is_explicit:
        report.notes.append(f"the seed was {seed.resolved_value}")
    ties = target.destination.get_ties(values)  # the model may have ties that the file does not record
    changes = {
        alias: cast_lazy_tensor(data, index.tensors[alias].data.dtype, alias)
        for name, data in values.items()
        for alias in ties.get_group(name)
    }
    if exclude is not None:
        selection = target.destination.names.select_names(only, exclude)
        index = index.with_exclusions(selection, changes_values=True)
    return index.with_data(changes, ValueChange.REPLACED).with_report(report)


def build_row_filler(fill: Any, seed: Seed) -> RowFiller | None:
    """Return the function that fills the rows that `resize` adds, or None if `fill` is "mean"."""
    if isinstance(fill, str) and fill.strip().lower() == "mean":
        return None
    scheme = parse_scheme(fill)

    def generate_rows(name: str, dtype: DType, full_shape: Shape, added_shape: Shape) -> LazyTensor:
        # A matrix scheme's scale depends on the fan of the full tensor, so sample that and take its last block.
        sampled_shape = full_shape if scheme.needs_matrix else added_shape
        offsets = tuple(size - added_size for size, added_size in zip(sampled_shape, added_shape, strict=True))
        data = scheme.generate_values(name, dtype, sampled_shape, seed)
        return cast_lazy_tensor(data.slice_block(offsets, added_shape), dtype, name)

    return generate_rows
