"""Compressed records: round trips, the documented layout, and records that are corrupt or crafted."""

import json
import runpy
import struct
import tracemalloc
import zlib
from compression import zstd

import numpy as np
import pytest
import safetensors.numpy
from helpers import FIXTURES, assert_same_tensors, get_tensor_bytes, raises_surgery_error
from hypothesis import given
from hypothesis import strategies as st

import ckptsurgeon as cs
from ckptsurgeon.formats.snapshot import record_writer
from ckptsurgeon.formats.snapshot.record_reader import CHUNK_BYTES, CompressedSource
from ckptsurgeon.formats.snapshot.record_writer import RecordEncoder, iter_record_parts
from ckptsurgeon.tensors.byte_sources import MemoryBytes
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME
from ckptsurgeon.tensors.lazy import ArrayTensor


def encode_record(array, base=None):
    """Return the record of `array`, and the base that it uses."""
    encoder = RecordEncoder(ArrayTensor(DTYPES_BY_NAME[array.dtype.name], array), base)
    return b"".join(part for _, part in iter_record_parts([encoder])), encoder.base


def open_record(record, size, base=None):
    return CompressedSource(MemoryBytes(bytes(record), "pack"), size, base, "w")


def compress_array(array, base=None):
    record, used_base = encode_record(array, base)
    return open_record(record, array.nbytes, used_base)


@given(
    dtype=st.sampled_from(["uint8", "float16", "float32", "int64", "complex128"]),
    element_count=st.integers(1, 3000),
    change_rate=st.sampled_from([0, 0.01, 0.2, 1]),
    seed=st.integers(0, 99),
)
def test_any_bit_pattern_is_restored_from_record_and_delta(dtype, element_count, change_rate, seed):
    generator = np.random.default_rng(seed)
    size = element_count * np.dtype(dtype).itemsize
    first = generator.choice(np.array([0, 1, 0x7F, 0x80, 0xFF, seed], np.uint8), size)
    second = np.where(generator.random(size) < change_rate, generator.integers(256, size=size, dtype=np.uint8), first)
    base = compress_array(first.view(dtype))
    assert base.read(0, size) == first.tobytes()
    assert compress_array(second.view(dtype), base).read(0, size) == second.tobytes()


@pytest.mark.parametrize("size", [3 * CHUNK_BYTES, 3 * CHUNK_BYTES + 4])
def test_any_byte_range_of_multi_batch_delta_is_readable(size, monkeypatch):
    monkeypatch.setattr(record_writer, "_BATCH_BYTES", 2 * CHUNK_BYTES)
    generator = np.random.default_rng(0)
    weights = generator.standard_normal(size // 4, np.float32)
    base = compress_array(weights)
    weights *= 1.00001
    delta = compress_array(weights, base)
    assert delta.base is base
    for start, length in [(0, size), (CHUNK_BYTES - 1, 2), (size - 1, 1), *generator.integers(size, size=(8, 2))]:
        assert delta.read(start, length) == weights.tobytes()[start : start + length]


def test_unrelated_values_are_not_stored_as_delta():
    first, second = np.random.default_rng(0).standard_normal((2, 10_000), np.float32)
    assert compress_array(second, compress_array(first)).base is None


@given(data=st.data())
def test_modified_record_is_rejected_or_decodes_to_original(data):
    weights = np.random.default_rng(0).standard_normal(400).astype(np.float16).repeat(2)
    record = bytearray(encode_record(weights)[0])
    offsets = st.integers(0, len(record) - 1) | st.integers(len(record) - 16, len(record) - 1)
    for offset in data.draw(st.lists(offsets, min_size=1, max_size=3)):
        record[offset] = data.draw(st.integers(0, 255))
    record = record[: data.draw(st.just(len(record)) | offsets)]
    try:
        assert open_record(record, weights.nbytes).read(0, weights.nbytes) == weights.tobytes()
    except cs.SurgeryError as error:
        assert "pack is corrupt: w cannot be decompressed" in str(error)


@pytest.mark.parametrize(("window_log", "message"), [(17, "does not contain the expected"), (27, "frame is invalid")])
def test_decompression_bomb_is_rejected_in_bounded_memory(window_log, message):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: window_log})
    frame = b"".join(compressor.compress(bytes(1 << 20)) for _ in range(200)) + compressor.flush()
    source = open_record(frame + struct.pack("<IIB", 0, len(frame), 1), 100_000)
    tracemalloc.start()
    with raises_surgery_error(message):
        source.read(0, 1)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2_000_000


def test_small_record_cannot_declare_huge_tensor():
    zeros = np.zeros(CHUNK_BYTES, np.float32)
    record, _ = encode_record(zeros)
    assert open_record(record, zeros.nbytes).read(0, zeros.nbytes) == zeros.tobytes()
    with raises_surgery_error("over 100 times as many"):
        open_record(record, 2 * zeros.nbytes)


def decode_as_documented(location, size):
    """Decode the tensor at `location` in the fixture, using only docs/store-format.md and other libraries."""
    pack = safetensors.numpy.load_file(FIXTURES / "store-v3/data" / location["file"])
    record = pack[location["key"]].tobytes()
    assert (len(record), zlib.crc32(record)) == (location["compressed_bytes"], location["crc"])
    word_size = record[-1]
    word_dtype = np.dtype(f"<u{word_size}")
    base = decode_as_documented(location["base"], size) if "base" in location else None
    chunk_starts = range(0, size, 524_288)
    table = record[-1 - len(chunk_starts) * 4 * (1 + word_size) : -1]
    content = b""
    for start, (crc, *plane_sizes) in zip(chunk_starts, struct.iter_unpack(f"<{1 + word_size}I", table), strict=True):
        word_count = min(524_288, size - start) // word_size
        planes = []
        for plane_size in plane_sizes:
            planes.append(record[:plane_size] if plane_size == word_count else zstd.decompress(record[:plane_size]))
            record = record[plane_size:]
        words = np.frombuffer(np.frombuffer(b"".join(planes), np.uint8).reshape(word_size, -1).T.tobytes(), word_dtype)
        if base is not None:
            words = np.frombuffer(base, word_dtype, word_count, start) + words - int.from_bytes(b"\x80" * word_size)
        assert zlib.crc32(words.tobytes()) == crc
        content += words.tobytes()
    return content


@pytest.mark.parametrize("step", [1, 2, 4])
def test_format_3_fixture_is_readable_and_matches_specification(step):
    expected = runpy.run_path(str(FIXTURES / "make.py"))["build_drifting_tensors"](step)
    path = FIXTURES / f"store-v3/compressed-{step}.snapshot.json"
    assert_same_tensors(cs.open(path), expected)
    manifest = json.loads(path.read_text())
    assert manifest["metadata"]["step"] == step
    locations = manifest["ranks"][0]["weights"]
    del locations["small"]
    for name, location in locations.items():
        assert ("base" in location) == (step != 4 and name != "frozen"), name
        assert decode_as_documented(location, expected[name].nbytes) == bytes(get_tensor_bytes(expected[name]))
