"""The dequantization functions of bitsandbytes, compressed-tensors, transformers and gguf, which are all optional."""

import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any, NamedTuple

lazy import torch

from ckptsurgeon.errors import SurgeryError


class DecoderLibrary(NamedTuple):
    """An optional library that decodes a quantized format."""

    package: str  # its name for pip
    module: str  # the module that has the decoder

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module.partition(".")[0]) is not None

    def import_module(self) -> Any:
        try:
            return importlib.import_module(self.module)
        except ImportError as error:
            raise SurgeryError(
                f"Reading this format requires {self.package}, which cannot be imported: {error}.",
                f"Install it with: pip install --upgrade {self.package}",
            ) from error


BITSANDBYTES = DecoderLibrary("bitsandbytes", "bitsandbytes.functional")
COMPRESSED_TENSORS = DecoderLibrary("compressed-tensors", "compressed_tensors")
TRANSFORMERS = DecoderLibrary("transformers", "transformers.integrations.mxfp4")
GGUF = DecoderLibrary("gguf", "gguf")

MXFP4_GROUP_SIZE = 32  # the elements that share one exponent


def dequantize_bitsandbytes_4bit(codes: torch.Tensor, state: Mapping[str, Any]) -> torch.Tensor:
    """Decode the bytes `codes` with `state`, which has the items of an unpacked `QuantState.as_dict`.

    The kernel is native code without bounds checks, so the caller must validate all sizes and dtypes.
    """
    functional = BITSANDBYTES.import_module()
    quant_state = functional.QuantState.from_dict(dict(state), codes.device)
    values: torch.Tensor = functional.dequantize_4bit(codes.view(-1, 1), quant_state)
    return values


def dequantize_bitsandbytes_8bit(codes: torch.Tensor, row_scales: torch.Tensor) -> torch.Tensor:
    values: torch.Tensor = BITSANDBYTES.import_module().int8_vectorwise_dequant(codes, row_scales)
    return values


def unpack_integers(words: torch.Tensor, bit_count: int, shape: tuple[int, int], packed_dim: int) -> torch.Tensor:
    """Return the int8 matrix of `shape` that compressed-tensors has packed into int32 `words` along `packed_dim`."""
    compressors = COMPRESSED_TENSORS.import_module().compressors
    codes: torch.Tensor = compressors.unpack_from_int32(words, bit_count, torch.Size(shape), packed_dim)
    return codes


def dequantize_integer_groups(
    codes: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None, bit_count: int
) -> torch.Tensor:
    """Decode the matrix `codes`, in whose rows each group of consecutive columns has a scale and a zero point."""
    quantization = COMPRESSED_TENSORS.import_module().quantization
    group_size = codes.shape[1] // scales.shape[1]
    arguments = quantization.QuantizationArgs(num_bits=bit_count, group_size=group_size, symmetric=zero_points is None)
    values: torch.Tensor = quantization.dequantize(codes, scales, zero_points, arguments)
    return values


def dequantize_compressed_mxfp4(codes: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """Decode rows of compressed-tensors' `mxfp4-pack-quantized` format."""
    library = COMPRESSED_TENSORS.import_module()
    scheme = library.quantization.preset_name_to_scheme("MXFP4A16", ["Linear"])
    state = {"weight_packed": codes, "weight_scale": exponents}
    values: torch.Tensor = library.compressors.MXFP4PackedCompressor.decompress(state, scheme)["weight"]
    return values


def dequantize_mxfp4_experts(codes: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """Decode gpt-oss's `codes` of shape (experts, outputs, groups, 16) to bfloat16 (experts, inputs, outputs)."""
    values: torch.Tensor = TRANSFORMERS.import_module().convert_moe_packed_tensors(codes, exponents)
    return values


class GgmlType(NamedTuple):
    """The element type of a GGUF tensor."""

    name: str
    block_size: int  # in elements
    block_bytes: int
    has_decoder: bool


def get_ggml_type(type_id: int) -> GgmlType | None:
    """Return the type that a GGUF header stores as `type_id`, or None if the installed gguf does not know it."""
    gguf = GGUF.import_module()
    if type_id not in gguf.GGML_QUANT_SIZES:
        return None
    member = gguf.GGMLQuantizationType(type_id)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[member]
    return GgmlType(member.name, block_size, block_bytes, has_decoder=member in gguf.quants._type_traits)


def dequantize_ggml_blocks(content: Any, ggml_type: GgmlType) -> Any:
    """Decode the NumPy bytes `content`, a whole number of blocks, to a flat float32 array."""
    gguf = GGUF.import_module()
    # gguf loops over the rows in Python, so all blocks are passed as one row.
    return gguf.dequantize(content.reshape(1, -1), gguf.GGMLQuantizationType[ggml_type.name]).reshape(-1)
