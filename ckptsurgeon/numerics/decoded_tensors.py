"""Lazy tensors whose packed codes are decoded by an optional library, one chunk at a time."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries.decoders import GGUF, DecoderLibrary, GgmlType, dequantize_ggml_blocks
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import FLOAT32, DType
from ckptsurgeon.tensors.lazy import CHUNK_ELEMENTS, LazyTensor, Shape, read_through_buffer


class DecodedTensor(LazyTensor):
    """The base class of tensors that are decoded in units of `unit_size` consecutive elements, such as rows."""

    library: DecoderLibrary
    chunk_factor = 1  # one call of the library decodes up to this multiple of `CHUNK_ELEMENTS`

    def __init__(self, dtype: DType, shape: Shape, inputs: Sequence[LazyTensor], unit_size: int) -> None:
        super().__init__(dtype, shape)
        self.inputs = inputs
        self.unit_size = unit_size
        self.read_unit = max(1, min(self.size, self.chunk_factor * CHUNK_ELEMENTS) // unit_size) * unit_size

    @abstractmethod
    def decode_units(self, start: int, stop: int) -> Array:
        """Return the elements of the units `start:stop` as a flat array. The tensor's last unit may be partial."""

    def read(self, start: int, stop: int) -> Array:
        if not 0 < stop - start <= self.read_unit:
            return read_through_buffer(self, start, stop)
        first_unit, offset = divmod(start, self.unit_size)
        values = self.decode_units(first_unit, -(-stop // self.unit_size))
        return values[offset : offset + stop - start]

    def read_into(self, out: Array, start: int) -> None:
        elements = out.view(self.dtype.copy_dtype)
        for offset in range(0, elements.size, self.read_unit):
            chunk = elements[offset : offset + self.read_unit]
            chunk[:] = self.read(start + offset, start + offset + chunk.size).view(chunk.dtype)

    def validate_readable(self) -> None:
        self.library.import_module()


class GgmlTensor(DecodedTensor):
    """The float32 values of the quantized GGUF tensor `name`, whose blocks are the bytes `content`."""

    library = GGUF

    def __init__(self, name: str, shape: Shape, content: LazyTensor, ggml_type: GgmlType) -> None:
        super().__init__(FLOAT32, shape, [content], ggml_type.block_size)
        self._name = name
        self.content = content
        self.ggml_type = ggml_type

    def decode_units(self, start: int, stop: int) -> Array:
        self.validate_readable()
        block_bytes = self.ggml_type.block_bytes
        with np.errstate(all="ignore"):  # a stored scale may be inf or NaN, which `check` reports
            values: Array = dequantize_ggml_blocks(
                self.content.read(start * block_bytes, stop * block_bytes), self.ggml_type
            )
        return values

    def validate_readable(self) -> None:
        if not self.ggml_type.has_decoder:
            raise SurgeryError(
                f"{escape_control_characters(self._name)} is quantized as GGUF {self.ggml_type.name}, "
                "which the installed gguf cannot decode.",
                "Upgrade gguf, or use a file with another quantization type.",
            )
