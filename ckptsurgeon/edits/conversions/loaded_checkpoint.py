"""A checkpoint's tensors as transformers loads them into its model: renamed, fused or split, and tied."""

import re
from collections.abc import Mapping, Sequence

from ckptsurgeon.contents.config.architecture import Architecture, get_weight_shapes
from ckptsurgeon.contents.entries import TensorEntry, TieMarker
from ckptsurgeon.contents.index import Index
from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries.transformers_api import CONVERSION_ERRORS, WeightConversion
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.numerics.casting import build_constant_tensor, cast_lazy_tensor
from ckptsurgeon.tensors.dtypes import FLOAT32, FLOAT64
from ckptsurgeon.tensors.lazy import LazyTensor
lazy from ckptsurgeon.edits.conversions.tracing import Trace, UntraceableError  # it imports torch


class ConversionError(SurgeryError):
    """A conversion cannot be applied to a checkpoint's tensors."""


def trace_conversion(conversion: WeightConversion, tensors: Mapping[str, LazyTensor]) -> Trace:
    """Apply `conversion` lazily to `tensors`, which are keyed by checkpoint name."""
    inputs = {name: tensors[name] for name in conversion.source_names}
    dtypes = {data.dtype for data in inputs.values()}
    if len(dtypes) > 1:
        common_dtype = FLOAT64 if FLOAT64 in dtypes else FLOAT32
        inputs = {name: cast_lazy_tensor(data, common_dtype, name) for name, data in inputs.items()}
    description = f"transformers builds {format_name_list(conversion.targets)} from {format_name_list(inputs, 2)}"
    for names in conversion.source_groups:
        missing_name = _find_numbering_gap(names)
        if missing_name:
            raise ConversionError(f"{description}, but {escape_control_characters(missing_name)} is missing.")
    try:
        return Trace(conversion.convert_tensors, inputs)
    except UntraceableError as operation:
        raise ConversionError(
            f"{description} with an unsupported operation: {operation}. Load the checkpoint with from_pretrained."
        ) from None
    except CONVERSION_ERRORS as error:
        raise ConversionError(f"{description}, but the conversion fails: {error}.") from error


def _find_numbering_gap(names: Sequence[str]) -> str | None:
    """Return the first name missing from the numbered sequence `names`, or None.

    Stacking a sequence with a gap would renumber the later experts.
    """
    tokenized = [re.split(r"([0-9]+)", name) for name in names]  # the numbers are at the odd indices
    varying = [index for index, column in enumerate(zip(*tokenized, strict=False)) if len(set(column)) > 1]
    if len(varying) != 1 or varying[0] % 2 == 0:
        return None
    index = varying[0]
    missing_numbers = set(range(len(names))) - {int(tokens[index]) for tokens in tokenized}
    if not missing_numbers:
        return None
    return "".join([*tokenized[0][:index], str(min(missing_numbers)), *tokenized[0][index + 1 :]])


class LoadedCheckpoint:
    """A two-way mapping between the tensors of `file` and those of the model that `architecture` describes.

    Attributes:
        index: The tensors of `file`, in the model's layout.
    """

    def __init__(self, file: Index, architecture: Architecture) -> None:
        self.file = file
        self.architecture = architecture
        self.conversions = architecture.plan_loading(get_weight_shapes(file))
        self._tensors = {name: entry.data for name, entry in file.tensors.items()}
        loaded: dict[str, LazyTensor] = {}
        for conversion in self.conversions:
            loaded |= self._compute_results_or_placeholders(conversion)
        entries = {name: TensorEntry(loaded[name]) for name in architecture.shapes if name in loaded}
        for group in architecture.ties.groups:
            tied = [loaded[name] for name in group if name in loaded]
            if tied and all(has_same_bytes(tied[0], data) for data in tied[1:]):
                entries |= dict.fromkeys(group, TensorEntry(tied[0], TieMarker()))
        self.index = Index(entries, file.label)

    def _trace_conversion(self, conversion: WeightConversion) -> Trace:
        first_name = conversion.source_names[0]
        quantized = self.file.roles.quantized
        if first_name not in self._tensors:  # it is packed, under another name
            prefix = first_name.removesuffix("weight")
            quantized.validate_unquantized_names(
                (name for name in quantized if name.startswith(prefix)), self.file.label
            )
        quantized.validate_unquantized_names(conversion.source_names, self.file.label)
        return trace_conversion(conversion, self._tensors)

    def _compute_results_or_placeholders(self, conversion: WeightConversion) -> dict[str, LazyTensor]:
        """Return the results of `conversion`, or placeholders if it fails. `to_file_layout` rejects placeholders."""
        try:
            return self._trace_conversion(conversion).results
        except SurgeryError:
            shapes = self.architecture.shapes
            return {name: build_constant_tensor(0, FLOAT32, shapes.get(name, ()), name) for name in conversion.targets}

    def to_file_layout(self, values: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Convert `values` from the model's layout to the file's. A name that no conversion produces is unchanged."""
        unconverted = dict(values)
        file_values: dict[str, LazyTensor] = {}
        for conversion in self.conversions:
            results = {name: unconverted.pop(name) for name in conversion.targets if name in values}
            if results:
                file_values |= self.invert_conversion(conversion, results)
        return unconverted | file_values

    def invert_conversion(
        self, conversion: WeightConversion, results: Mapping[str, LazyTensor]
    ) -> dict[str, LazyTensor]:
        """Return the file tensors from which `conversion` would produce `results`, a subset of its targets."""
        trace = self._trace_conversion(conversion)
        if not conversion.has_converter:
            return trace.compute_inputs(results)
        for name, data in results.items():
            if data.shape != trace.results[name].shape:
                raise ConversionError(
                    f"{escape_control_characters(name)} has shape {data.shape}, but {self.file.label} stores it as "
                    f"{format_name_list(conversion.source_names, 2)}, "
                    f"which transformers converts to shape {trace.results[name].shape}."
                )
        cast_results = {name: cast_lazy_tensor(data, trace.results[name].dtype, name) for name, data in results.items()}
        return trace.compute_inputs(cast_results)
