"""The layouts and the real sizes of a checkpoint's quantized weights. Nothing here imports torch or a decoder."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ckptsurgeon.contents.index import Index
from ckptsurgeon.names.quantization.weights import QuantizedWeight
lazy from ckptsurgeon.names.quantization.packed_layouts import (
    PackedLayout,
    UnknownPackedLayoutError,
    resolve_packed_layout,
)
lazy from ckptsurgeon.numerics.decoded_tensors import GgmlTensor


class QuantizedSize(NamedTuple):
    """The format and the size of the tensor that stores the codes of a quantized weight."""

    kind: str
    parameter_count: int  # of the unquantized weight; for a format without a decoder, the number of stored elements
    nbytes: int  # as stored


def read_packed_layout(index: Index, weight: QuantizedWeight) -> PackedLayout:
    """Return the layout of `weight`, which must have a `packing`. Raises `UnknownPackedLayoutError`."""
    assert weight.packing is not None
    names = {"codes": weight.codes, **dict(zip(weight.packing.keys, weight.scales, strict=False))}
    return resolve_packed_layout(weight.packing, {key: index.tensors[name].data for key, name in names.items()})


def find_packed_layouts(index: Index, weights: Iterable[QuantizedWeight]) -> dict[str, PackedLayout]:
    """Return the layout of each of `weights` that is packed and can be decoded, by the name of its codes."""
    layouts = {}
    for weight in weights:
        if weight.packing and all(name in index.tensors for name in weight.names):
            with suppress(UnknownPackedLayoutError):
                layouts[weight.codes] = read_packed_layout(index, weight)
    return layouts


def find_quantized_sizes(index: Index) -> dict[str, QuantizedSize]:
    """Return the size of each quantized weight, by the name of its codes."""
    weights = [weight for weight in index.roles.quantized.weights if weight.codes in index.tensors]
    layouts = find_packed_layouts(index, weights)
    sizes = {}
    for weight in weights:
        codes = index.tensors[weight.codes].data
        parameter_count = math.prod(layouts[weight.codes].shape) if weight.codes in layouts else codes.size
        sizes[weight.codes] = QuantizedSize(weight.kind, parameter_count, codes.nbytes)
    for name, entry in index.tensors.items():
        if isinstance(entry.data, GgmlTensor):
            kind = f"GGUF {entry.data.ggml_type.name}"
            sizes[name] = QuantizedSize(kind, entry.data.size, entry.data.content.nbytes)
    return sizes
