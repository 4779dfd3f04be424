"""The scale command, which multiplies weights by a number."""

import math
import reprlib
from functools import partial

import numpy as np

from ckptsurgeon.contents.changes import ValueChange
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.selection import find_special_tensors, select_float_tensors
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.names.conventions import parse_lora_factor_name
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.selectors import MatchKind, Selection
from ckptsurgeon.numerics.casting import cast_chunk, upcast_small_floats
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME, DType
from ckptsurgeon.tensors.lazy import ElementwiseTensor, LazyTensor


def scale_tensors(index: Index, selection: Selection, factor: float) -> Index:
    factor = _parse_factor(factor)
    tensors, skipped = _select_scalable_tensors(index, selection)
    products = {
        name: ElementwiseTensor(data.dtype, [data], partial(_multiply_chunk, factor, data.dtype, name))
        for name, data in tensors.items()
    }
    notes = []
    lora_letters = {lora_factor.letter for lora_factor in map(parse_lora_factor_name, tensors) if lora_factor}
    if lora_letters == {"A", "B"}:
        notes.append(f"both factors of the LoRA are scaled, so its update is {factor * factor:g} times as large")
    index = index.with_exclusions(selection, changes_values=True)
    return index.with_data(products, ValueChange.BLENDED).with_report(Report(skipped=skipped, notes=notes))


def _parse_factor(factor: float) -> float:
    try:
        is_finite = math.isfinite(factor)
    except TypeError, ValueError, OverflowError:
        is_finite = False
    if not is_finite:
        raise SurgeryError(f"The factor must be a finite number, not {reprlib.repr(factor)}.")
    return float(factor)


def _select_scalable_tensors(index: Index, selection: Selection) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Return the tensors to scale, and the reason for skipping each other selected tensor."""
    index.roles.quantized.validate_unquantized_names(selection.selected, index.label)
    selection.validate_no_split_ties(index.find_ties(selection.excluded))
    tensors, skipped = select_float_tensors(index, selection)
    for name in list(tensors):
        if _is_lora_alpha(index, name) and selection.selected[name] is not MatchKind.NAMED:
            del tensors[name]
            skipped[name] = "a LoRA's alpha is not a weight"
    special_names = find_special_tensors(index, selection.selected)
    if special_names:
        raise SurgeryError(f"{format_name_list(special_names)} cannot be scaled: scale supports only plain tensors.")
    if not tensors:
        raise SurgeryError(f"There is no floating-point tensor to scale in {format_name_list(selection.selected)}.")
    return tensors, skipped


def _is_lora_alpha(index: Index, name: str) -> bool:
    module, _, leaf = name.rpartition(".")
    return leaf == "alpha" and any(f"{module}.{factor}.weight" in index.tensors for factor in ("lora_down", "lora_A"))


def _multiply_chunk(factor: float, dtype: DType, name: str, values: Array) -> Array:
    """Multiply `values` by `factor` as torch does: in at least float32, with a single rounding to `dtype`."""
    try:
        with np.errstate(all="ignore", over="raise"):
            product = upcast_small_floats(values, dtype) * factor
    except FloatingPointError:
        raise SurgeryError(
            f"{escape_control_characters(name)} times {factor:g} exceeds the range of {dtype}."
        ) from None
    return cast_chunk(product, DTYPES_BY_NAME[product.dtype.name], dtype, name)
