"""The lossless codec for one chunk of a tensor. docs/store-format.md specifies its output, which must not change.

The chunk's bytes, or their differences from a base, are viewed as unsigned words and split into byte planes: plane `k`
has byte `k` of every word. Each plane is compressed separately, since only the upper ones are predictable.
"""

from collections.abc import Sequence
lazy from compression import zstd

import numpy as np

from ckptsurgeon.tensors.byte_sources import Array

WORD_SIZES = (1, 2, 4, 8)  # in bytes

_MAX_WINDOW_LOG = 20  # a frame may not make the decompressor allocate more than 1 MiB
_BIAS_BYTE = 0x80
_SAMPLE_SIZE = 1024  # bytes of a plane, from which its coding is chosen
_MAX_UNIFORM_COLLISION_RATE = 1.125 / 256  # that two bytes are equal; below it, the entropy exceeds 98% of 8 bits
_MAX_CHANGE_RATE = 1 / 8  # between sampled bytes of a plane; up to this, its runs are worth searching for
_MAX_COMPRESSED_FRACTION = 0.98  # a plane that shrinks less is stored as it is, which is faster to read
_MATCH_SEARCH_STRIDE = 4096
_LITERAL_COMPRESSION_MODE = 1002  # ZSTD_c_literalCompressionMode, for which Python has no name; 1 enables it


def encode_chunk(content: Array, word_size: int, base: Array | None) -> list[memoryview]:
    """Return the planes of the bytes `content`, or of their difference from `base`, which is overwritten."""
    if base is not None:
        differences = base.view(f"<u{word_size}")
        np.subtract(content.view(differences.dtype), differences, out=differences)
        differences += _get_bias(word_size)
        content = base
    return [_compress_plane(_extract_plane(content, word_size, index)) for index in range(word_size)]


def decode_chunk(planes: Sequence[Array], out: Array, *, is_delta: bool) -> None:
    """Fill the byte array `out` from the result of `encode_chunk`. For a delta, `out` must contain the base.

    Raises `ValueError` if a plane is invalid.
    """
    words = out.view(f"<u{len(planes)}")
    if is_delta:
        differences = np.empty_like(words)
        _merge_planes(planes, differences)
        differences -= _get_bias(words.itemsize)
        words += differences
    else:
        _merge_planes(planes, words)


def _get_bias(word_size: int) -> int:
    """Return the word whose bytes are all `_BIAS_BYTE`. Adding it to a small difference changes only the low bytes."""
    return int.from_bytes(bytes([_BIAS_BYTE]) * word_size)


def _extract_plane(content: Array, word_size: int, index: int) -> Array:
    """Return a copy of `content[index::word_size]`.

    NumPy vectorizes a narrowing cast, but not a strided copy. So this truncates the words that start at byte `index`.
    The last of those would end outside `content`.
    """
    plane = np.empty(content.size // word_size, np.uint8)
    plane[:-1] = content[index : index - word_size].view(f"<u{word_size}")
    plane[-1] = content[index - word_size]
    return plane


def _merge_planes(planes: Sequence[Array], words: Array) -> None:
    """Decompress `planes` into the bytes of `words`."""
    words[:] = _decompress_plane(planes[0], words.size)  # a widening cast is faster than a strided copy
    for index in range(1, len(planes)):
        words.view(np.uint8)[index :: len(planes)] = _decompress_plane(planes[index], words.size)


def _compress_plane(plane: Array) -> memoryview:
    """Return one zstd frame that is shorter than `plane`, or else the bytes of `plane`."""
    stride = plane.size // _SAMPLE_SIZE | 1  # odd, so that the sample covers all columns
    sample = plane[::stride].copy()
    if _is_uniform(sample):
        return plane.data
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {parameter.compression_level: 1, parameter.hash_log: 6, parameter.min_match: 7}
    if np.count_nonzero(sample[1:] != sample[:-1]) > _MAX_CHANGE_RATE * sample.size:
        # The repeats in such a plane are accidental. Huffman coding alone is both faster and smaller.
        options[parameter.target_length] = _MATCH_SEARCH_STRIDE
        options[_LITERAL_COMPRESSION_MODE] = 1
    frame = zstd.compress(plane.data, options=options)
    return memoryview(frame) if len(frame) < _MAX_COMPRESSED_FRACTION * plane.size else plane.data


def _is_uniform(sample: Array) -> bool:
    """Return whether the bytes in `sample` are too evenly distributed for Huffman coding to save space."""
    counts = np.bincount(sample)
    equal_pair_count = int(counts @ counts) - sample.size
    return equal_pair_count < _MAX_UNIFORM_COLLISION_RATE * sample.size**2


def _decompress_plane(content: Array, size: int) -> Array:
    """Return the `size` bytes of a plane. Time and memory are bounded by `size`, whatever its frame declares."""
    if content.size == size:
        return content
    decompressor = zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_LOG})
    try:
        plane = decompressor.decompress(content.data, max_length=size + 1)
    except zstd.ZstdError as error:
        raise ValueError(f"a zstd frame is invalid ({error})") from error
    if len(plane) != size or not decompressor.eof:
        raise ValueError(f"a zstd frame does not contain the expected {size:,} bytes")
    return np.frombuffer(plane, np.uint8)
