"""A lazy tensor for each packed format. It passes a chunk of the codes, with their scales, to the format's library."""

from functools import cached_property

import numpy as np
lazy import torch

from ckptsurgeon.libraries import decoders
from ckptsurgeon.libraries.decoders import MXFP4_GROUP_SIZE
from ckptsurgeon.names.quantization.packed_layouts import PackedLayout
from ckptsurgeon.names.quantization.packing import PackedFormat
from ckptsurgeon.numerics.decoded_tensors import DecodedTensor
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import UINT8
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.permutation import permute_lazy_tensor
from ckptsurgeon.tensors.slicing import reshape_lazy_tensor
lazy from ckptsurgeon.devices.torch_bridge import from_array, to_array

_ROWS_PER_PACKED_GROUP = 32  # the zero points of this many rows fill `bit_count` whole words


def decode_packed_weight(layout: PackedLayout) -> LazyTensor:
    """Return the values of the weight that `layout` describes, in the dtype that its library returns."""
    values = _DECODERS[layout.format](layout)
    return permute_lazy_tensor(values, range(len(values.shape))[::-1]) if layout.is_transposed else values


def is_decoder_installed(layout: PackedLayout) -> bool:
    return _DECODERS[layout.format].library.is_installed


def _read_rows(data: LazyTensor, start: int, stop: int) -> torch.Tensor:
    """Return `data[start:stop]`. As in a slice, `stop` may be past the end."""
    row_size = data.size // data.shape[0]
    elements = data.read(start * row_size, min(stop * row_size, data.size))
    return from_array(elements, data.dtype).view(-1, *data.shape[1:])


class _PackedTensor(DecodedTensor):
    """The base class of the decoders. By default, a unit is one row."""

    chunk_factor = 4  # with smaller chunks, the overhead of torch's calls doubles the time

    def __init__(self, layout: PackedLayout) -> None:
        self._layout = layout
        self._tensors = layout.tensors
        super().__init__(layout.dtype, layout.decoded_shape, list(layout.tensors.values()), self._get_unit_size())

    def _get_unit_size(self) -> int:
        return self._layout.decoded_shape[-1]


class _Bitsandbytes4BitTensor(_PackedTensor):
    """A unit is one block of the flattened weight or, if the scales are quantized too, one block of scales."""

    library = decoders.BITSANDBYTES

    def _get_unit_size(self) -> int:
        state = self._layout.quant_state
        return int(state["blocksize"] * state.get("nested_blocksize", 1))

    def decode_units(self, start: int, stop: int) -> Array:
        state = dict(self._layout.quant_state)
        blocks_per_unit = state.get("nested_blocksize", 1)
        state["absmax"] = _read_rows(self._tensors["absmax"], start * blocks_per_unit, stop * blocks_per_unit)
        state["quant_map"] = _read_rows(self._tensors["quant_map"], 0, 16)
        if "nested_blocksize" in state:
            state["nested_absmax"] = _read_rows(self._tensors["nested_absmax"], start, stop)
            state["nested_quant_map"] = _read_rows(self._tensors["nested_quant_map"], 0, 256)
        codes = self._read_code_bytes(start, stop)
        # A partial block would select another kernel, which is slower and gives some zeros another sign.
        codes = torch.nn.functional.pad(codes, (0, -len(codes) % (state["blocksize"] // 2)))
        state["shape"] = [2 * len(codes)]
        return to_array(decoders.dequantize_bitsandbytes_4bit(codes, state)).reshape(-1)

    def _read_code_bytes(self, start: int, stop: int) -> torch.Tensor:
        """Return the bytes of the units `start:stop`. Each has two codes, whatever the dtype of the stored tensor."""
        data = self._tensors["codes"]
        elements_per_unit = self.unit_size // (2 * data.dtype.itemsize)
        return from_array(data.read(start * elements_per_unit, min(stop * elements_per_unit, data.size)), UINT8)


class _Bitsandbytes8BitTensor(_PackedTensor):
    library = decoders.BITSANDBYTES

    def decode_units(self, start: int, stop: int) -> Array:
        codes = _read_rows(self._tensors["codes"], start, stop)
        scales = _read_rows(self._tensors["SCB"], start, stop)
        return to_array(decoders.dequantize_bitsandbytes_8bit(codes, scales)).reshape(-1)


class _PackedIntegerTensor(_PackedTensor):
    library = decoders.COMPRESSED_TENSORS

    def decode_units(self, start: int, stop: int) -> Array:
        bit_count = self._layout.bit_count
        words = _read_rows(self._tensors["codes"], start, stop)
        codes = decoders.unpack_integers(words, bit_count, (stop - start, self.shape[1]), packed_dim=1)
        scales = self._read_group_values("weight_scale", start, stop)
        zero_points = self._read_group_values("weight_zero_point", start, stop) if self._is_asymmetric else None
        if "weight_g_idx" not in self._tensors:
            return to_array(decoders.dequantize_integer_groups(codes, scales, zero_points, bit_count)).reshape(-1)
        # With activation order, the columns of a group are scattered. The library decodes only consecutive ones.
        order = self._column_order
        sorted_values = decoders.dequantize_integer_groups(codes[:, order], scales, zero_points, bit_count)
        return to_array(torch.empty_like(sorted_values).index_copy_(1, order, sorted_values)).reshape(-1)

    @property
    def _is_asymmetric(self) -> bool:
        return "weight_zero_point" in self._tensors

    @cached_property
    def _column_order(self) -> torch.Tensor:
        return torch.from_numpy(np.argsort(self._tensors["weight_g_idx"].to_array(), kind="stable"))

    def _read_group_values(self, key: str, start: int, stop: int) -> torch.Tensor:
        """Return the scales or the zero points of the rows `start:stop`, with one column for each group."""
        data = self._tensors[key]
        if data.dtype.name != "int32":
            return _read_rows(data, start, stop) if data.size > 1 else from_array(data.read(0, 1), data.dtype)[None]
        bit_count = self._layout.bit_count
        first_group, offset = divmod(start, _ROWS_PER_PACKED_GROUP)
        words = _read_rows(data, first_group * bit_count, -(-stop // _ROWS_PER_PACKED_GROUP) * bit_count)
        shape = (offset + stop - start, data.shape[1])
        return decoders.unpack_integers(words, bit_count, shape, packed_dim=0)[offset:]


class _CompressedMxfp4Tensor(_PackedTensor):
    library = decoders.COMPRESSED_TENSORS

    def decode_units(self, start: int, stop: int) -> Array:
        codes = _read_rows(self._tensors["codes"], start, stop)
        exponents = _read_rows(self._tensors["weight_scale"], start, stop)
        return to_array(decoders.dequantize_compressed_mxfp4(codes, exponents)).reshape(-1)


class _Mxfp4ExpertsTensor(_PackedTensor):
    """A unit is the rows of one expert that share their exponents: one group of inputs, for all outputs.

    The file stores the transpose of each expert. Permuting the codes is cheaper than permuting the values, which are
    four times as large. The library then decodes each unit as if it were an expert with a single group.
    """

    library = decoders.TRANSFORMERS

    def __init__(self, layout: PackedLayout) -> None:
        super().__init__(layout)
        expert_count, output_count, group_count, byte_count = self._tensors["codes"].shape
        unit_shape = (expert_count * group_count, output_count, 1)
        codes = permute_lazy_tensor(self._tensors["codes"], (0, 2, 1, 3))
        self._codes = reshape_lazy_tensor(codes, (*unit_shape, byte_count))
        self._exponents = reshape_lazy_tensor(permute_lazy_tensor(self._tensors["scales"], (0, 2, 1)), unit_shape)
        self.inputs = [self._codes, self._exponents]

    def _get_unit_size(self) -> int:
        return MXFP4_GROUP_SIZE * self._layout.decoded_shape[-1]

    def decode_units(self, start: int, stop: int) -> Array:
        codes = _read_rows(self._codes, start, stop)
        exponents = _read_rows(self._exponents, start, stop)
        return to_array(decoders.dequantize_mxfp4_experts(codes, exponents)).reshape(-1)


_DECODERS: dict[PackedFormat, type[_PackedTensor]] = {
    PackedFormat.BITSANDBYTES_4BIT: _Bitsandbytes4BitTensor,
    PackedFormat.BITSANDBYTES_8BIT: _Bitsandbytes8BitTensor,
    PackedFormat.PACKED_INTEGERS: _PackedIntegerTensor,
    PackedFormat.COMPRESSED_MXFP4: _CompressedMxfp4Tensor,
    PackedFormat.MXFP4_EXPERTS: _Mxfp4ExpertsTensor,
}
