"""Presents a quantized checkpoint as a plain one, where it is the source of a transfer or is compared with others."""

from collections.abc import Hashable, Iterable

from ckptsurgeon.contents.gguf_layouts import FORMAT_NAME as GGUF_FORMAT_NAME
from ckptsurgeon.contents.gguf_layouts import describe_unknown_layout, has_llama_cpp_names
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.quantized_weights import find_packed_layouts
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.quantization.weights import QuantizedWeight, is_quant_state
lazy from ckptsurgeon.edits.dequantization.weights import with_dequantized_weights


def decode_source(source: Index, destination: Destination) -> Index:
    """Return `source` with its packed weights decoded, unless `destination` is quantized and may accept their codes.

    A packed weight has another shape or name than its values, so this precedes the matching of names.
    """
    if source.format == GGUF_FORMAT_NAME:
        _validate_gguf_layout(source, destination)
    return source if destination.quantized else decode_packed_weights(source)


def decode_packed_weights(index: Index) -> Index:
    """Return `index` with the names, shapes and values that its packed weights have in the unquantized model."""
    return _with_decodable_weights(index, index.roles.quantized.weights)


def decode_for_comparison(first: Index, second: Index) -> tuple[Index, Index]:
    """Return both indexes with their packed weights decoded, except those that both store in the same layout."""
    return _decode_unshared_weights(first, second), _decode_unshared_weights(second, first)


def _decode_unshared_weights(index: Index, other: Index) -> Index:
    other_layouts = {_get_stored_layout(other, weight) for weight in other.roles.quantized.weights}
    weights = index.roles.quantized.weights
    unshared_weights = [weight for weight in weights if _get_stored_layout(index, weight) not in other_layouts]
    return _with_decodable_weights(index, unshared_weights)


def _get_stored_layout(index: Index, weight: QuantizedWeight) -> Hashable:
    """Return a key that is equal for two weights if their stored tensors can be compared element by element."""
    names = [name for name in (weight.codes, *weight.scales) if name in index.tensors and not is_quant_state(name)]
    return weight.kind, frozenset((name, index.tensors[name].data.dtype, index.shapes[name]) for name in names)


def _with_decodable_weights(index: Index, weights: Iterable[QuantizedWeight]) -> Index:
    """Decode those `weights` that are in a supported packed layout. The others raise an error only if they are used."""
    decodable = [index.roles.quantized[name] for name in find_packed_layouts(index, weights)]
    return with_dequantized_weights(index, decodable, dtype=None) if decodable else index


def _validate_gguf_layout(source: Index, destination: Destination) -> None:
    """Raise if llama.cpp's converter may have changed the values of `source` in a way that is not undone."""
    problem = describe_unknown_layout(source.original.metadata, source.original.entries)
    if problem and not has_llama_cpp_names(destination.tensors):
        raise SurgeryError(
            f"{source.label} cannot be a source for {destination.names.label}: {problem}.",
            "Convert it with transformers' from_pretrained(gguf_file=...). "
            "To use the values as they are stored, convert the file to .safetensors first.",
        )
