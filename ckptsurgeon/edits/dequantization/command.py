"""The dequantize command, which turns a quantized checkpoint into a plain one."""

from dataclasses import replace

from ckptsurgeon.contents.entries import ValueEntry
from ckptsurgeon.contents.gguf_layouts import FORMAT_NAME as GGUF_FORMAT_NAME
from ckptsurgeon.contents.gguf_layouts import QUANTIZATION_KEYS
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.selection import with_quantization_groups
from ckptsurgeon.edits.values.cast import cast_selection, select_entries_and_buffers
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step
from ckptsurgeon.names.selectors import Selection, Selector
from ckptsurgeon.tensors.dtypes import DType

_PICKLED_KINDS = ("quantized", "packed quantized", "subclass")  # values of `ValueEntry.tensor_kind`


def dequantize_tensors(index: Index, dtype: DType, only: Selector | None, exclude: Selector | None) -> Index:
    """Decode the selected quantized weights to `dtype`, and cast the other selected weights to it."""
    if dtype.bits < 16:
        raise SurgeryError(
            f"dtype is {dtype}, but dequantized weights need at least 16 bits.", "Use bf16, fp16, fp32 or fp64."
        )
    quantized = index.roles.quantized
    selection = with_quantization_groups(quantized, select_entries_and_buffers(index, only, exclude))
    _validate_no_quantized_objects(index, selection)
    weights = quantized.find_weights_by_codes(selection.selected)
    if index.format == GGUF_FORMAT_NAME:  # its reader decodes the tensors, so only the markers are left
        metadata = {key: text for key, text in index.metadata.items() if key not in QUANTIZATION_KEYS}
        return replace(cast_selection(index, selection, dtype, weights), metadata=metadata)
    if not weights:
        raise SurgeryError(
            f"There is no quantized weight in the selected part of {index.label}.",
            f"To change the dtype of plain weights, use {format_step('cast', dtype.name)}.",
        )
    return cast_selection(index, selection, dtype, weights)


def _validate_no_quantized_objects(index: Index, selection: Selection) -> None:
    """Raise for a selected tensor that is pickled with its quantization, as by torch.ao or torchao."""
    for name, entry in index.entries.items():
        if name in selection.selected and isinstance(entry, ValueEntry) and entry.tensor_kind in _PICKLED_KINDS:
            raise SurgeryError(
                f"{escape_control_characters(name)} in {index.label} is a {entry.tensor_kind} tensor of torch, "
                "which cannot be dequantized.",
                "Load it with the library that wrote it, and call its dequantize().",
            )
