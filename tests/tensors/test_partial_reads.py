"""Any range or block of any chain of edits equals torch's result. Patched limits exercise all code paths."""

import math
import sys
from contextlib import contextmanager
from itertools import pairwise, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptsurgeon.devices.torch_bridge import DTYPES_BY_TORCH_DTYPE, TorchTensor, to_array, to_byte_array
from ckptsurgeon.devices.write_executor import materialize_tensor
from ckptsurgeon.edits.lora.arithmetic import add_lora_product
from ckptsurgeon.edits.shapes import arguments, pick_permute_reshape, resize
from ckptsurgeon.edits.value_transfer import shape_adaptation
from ckptsurgeon.formats.snapshot.packs import to_packable_tensor
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.numerics.dequantization import dequantize_fp8
from ckptsurgeon.tensors.blocks import BlockTensor
from ckptsurgeon.tensors.byte_sources import MemoryBytes
from ckptsurgeon.tensors.dtypes import FLOAT32, FLOAT64
from ckptsurgeon.tensors.geometry import build_block_slices, compute_extent, with_size
from ckptsurgeon.tensors.permutation import build_strided_tensor, permute_lazy_tensor
from ckptsurgeon.tensors.read_cache import FullyComputedTensor
from ckptsurgeon.tensors.slicing import concatenate_lazy_tensors

SHAPES = st.lists(st.integers(1, 7), max_size=4).map(tuple)


@contextmanager
def patch_size_limits(draw):
    sizes = {
        "CHUNK_ELEMENTS": draw(st.sampled_from([1, 5, 24])),
        "LOCAL_GAP_ELEMENTS": draw(st.sampled_from([1, 3])),
        "_MIN_STRIP_ELEMENTS": 4,
        "_CACHE_LINE_BYTES": 4,
        "_MEMORY_BUDGET_BYTES": draw(st.sampled_from([48, 400, 1 << 20])),
        "_MIN_BAND_BYTES": 64,
    }
    with pytest.MonkeyPatch.context() as patch:
        for module in [module for name, module in sys.modules.items() if name.startswith("ckptsurgeon.")]:
            for name in sizes.keys() & vars(module).keys():
                patch.setattr(module, name, sizes[name])
        yield


def build_random_tensor(shape, dtype=torch.float32):
    return torch.randint(-99, 99, shape).to(dtype)


def generate_block(draw, shape):
    offsets = tuple(draw(st.integers(0, size - 1)) for size in shape)
    return offsets, tuple(draw(st.integers(1, size - offset)) for size, offset in zip(shape, offsets, strict=True))


def build_stored_tensor(draw, storage, shape, strides):
    source = MemoryBytes(to_byte_array(storage), "memory")
    source.read_unit = draw(st.sampled_from([1, 1, 64]))
    return build_strided_tensor(DTYPES_BY_TORCH_DTYPE[storage.dtype], shape, strides, source, 0)


def generate_source(draw, tensor):
    """Return `tensor` as a lazy tensor that is stored in any order, live, computed at once, or split into blocks."""
    shape = tuple(tensor.shape)
    dtype = DTYPES_BY_TORCH_DTYPE[tensor.dtype]
    kind = draw(st.sampled_from(["stored", "stored", "blocks", "live", "whole"]))
    view = torch.empty_permuted(shape, draw(st.permutations(range(len(shape)))), dtype=tensor.dtype).copy_(tensor)
    if kind == "stored":
        return build_stored_tensor(draw, view.as_strided([view.numel()], [1]), shape, view.stride())
    if kind == "blocks":
        ranges_by_dim = [pairwise(sorted({0, size, draw(st.integers(0, size))})) for size in shape]
        blocks = []
        for ranges in product(*ranges_by_dim):
            offsets = tuple(start for start, _ in ranges)
            block = tensor[tuple(slice(start, stop) for start, stop in ranges)]
            stored = build_stored_tensor(draw, block.flatten(), tuple(block.shape), block.contiguous().stride())
            blocks.append((offsets, stored))
        return BlockTensor(dtype, shape, draw(st.permutations(blocks)))
    return TorchTensor(view) if kind == "live" else FullyComputedTensor(dtype, shape, [], lambda: to_array(tensor))


def apply_random_edit(draw, data, tensor):
    """Apply the same random edit to the lazy `data` and to the equal torch `tensor`."""
    kinds = ["permute", "reshape", "cast", "block"] + ["pick", "pick", "mean", "concat", "overlap"] * bool(data.shape)
    dim = draw(st.integers(0, max(0, tensor.ndim - 1)))
    match draw(st.sampled_from(kinds)):
        case "permute":
            order = draw(st.permutations(range(tensor.ndim)))
            return permute_lazy_tensor(data, order), tensor.permute(order)
        case "reshape":
            shape = draw(st.sampled_from([(data.size,), data.shape[::-1]]))
            return data.slice_flat(0, shape), tensor.reshape(shape)
        case "cast":
            return cast_lazy_tensor(cast_lazy_tensor(data, FLOAT64, "w"), FLOAT32, "w"), tensor
        case "block":
            block = generate_block(draw, data.shape)
            return data.slice_block(*block), tensor[build_block_slices(*block)]
        case "pick":
            index = st.integers(0, data.shape[dim] - 1)
            ends = draw(
                st.lists(st.tuples(index, index, st.sampled_from([0, data.shape[dim]])), min_size=1, max_size=6)
            )
            runs = arguments.parse_indices(",".join(f"{first - shift}..{last - shift}" for first, last, shift in ends))
            indices = torch.tensor([index for run in runs for index in run]) % data.shape[dim]
            return pick_permute_reshape.pick_slices("w", data, runs, dim), tensor.index_select(dim, indices)
        case "mean":
            added = with_size(data.shape, dim, draw(st.integers(1, 6)))
            mean = tensor.double().mean(dim, keepdim=True).float().expand(added)
            size = arguments.TargetSize(added[dim], is_relative=True)
            return resize.resize_tensor("w", data, size, dim, None), torch.cat([tensor, mean], dim)
        case "concat":
            other = build_random_tensor(with_size(data.shape, dim, draw(st.integers(1, 4))))
            return concatenate_lazy_tensors([data, generate_source(draw, other), data], dim), torch.cat(
                [tensor, other, tensor], dim
            )
    current = build_random_tensor([draw(st.integers(1, 7)) for _ in data.shape])
    common = tuple(map(slice, map(min, data.shape, current.shape, strict=True)))
    result = current.clone()
    result[common] = tensor[common]
    return shape_adaptation.copy_overlap(data, generate_source(draw, current), "w")[0], result


def assert_reads_match(draw, data, tensor, **tolerance):
    start = draw(st.integers(0, tensor.numel()))
    stop = draw(st.integers(start, tensor.numel()))
    block = generate_block(draw, data.shape)
    for actual, expected in [
        (torch.tensor(data.read(start, stop)), tensor.flatten()[start:stop]),
        (torch.tensor(data.read_block(*block)), tensor[build_block_slices(*block)]),
        (materialize_tensor(data), tensor),
    ]:
        torch.testing.assert_close(actual, expected, **({"rtol": 0, "atol": 0} | tolerance))


@settings(max_examples=400)
@given(st.data(), SHAPES, st.integers(0, 3))
def test_edit_chain_reads_match_torch(data, shape, edit_count):
    with patch_size_limits(data.draw):
        tensor = build_random_tensor(shape)
        lazy = generate_source(data.draw, tensor)
        for _ in range(edit_count):
            if tensor.numel() < 1000:
                lazy, tensor = apply_random_edit(data.draw, lazy, tensor)
        assert_reads_match(data.draw, lazy, tensor, atol=1e-9)  # a mean of means may be added up in another order


@settings(max_examples=200)
@given(st.data(), SHAPES, st.sampled_from([torch.uint8, torch.float16, torch.complex128]))
def test_strided_view_reads_match_torch(data, shape, dtype):
    strides = tuple(data.draw(st.sampled_from([0, 1, 2, 3, 7, 20, 50])) for _ in shape)
    storage = build_random_tensor([compute_extent(shape, strides)], dtype)
    with patch_size_limits(data.draw):
        assert_reads_match(
            data.draw, build_stored_tensor(data.draw, storage, shape, strides), storage.as_strided(shape, strides)
        )


@given(st.data(), st.tuples(*[st.integers(1, 9)] * 3), st.booleans(), st.booleans())
def test_merged_lora_reads_match_torch(data, sizes, transposed, is_dora):
    outputs, inputs, rank = sizes
    weight = build_random_tensor([outputs, inputs]) + 0.25
    a = build_random_tensor([rank, inputs])
    b = build_random_tensor([outputs, rank])
    merged = weight + 0.5 * b @ a
    norms = build_random_tensor([outputs])
    if is_dora:
        merged *= (norms / merged.norm(dim=1))[:, None]
    with patch_size_limits(data.draw):
        parts = [generate_source(data.draw, tensor) for tensor in (weight.T if transposed else weight, a, b)]
        lazy = add_lora_product(
            *parts, 0.5, "w", transposed=transposed, magnitude=TorchTensor(norms) if is_dora else None
        )
        assert_reads_match(data.draw, lazy, merged.T if transposed else merged, rtol=1e-5)


@given(st.data(), st.sampled_from([(), (2,)]), st.sampled_from([((7, 9), (4, 2)), ((70, 90), (64, 32))]))
def test_dequantized_fp8_reads_match_torch(data, stack, sizes):
    shape, block = sizes
    codes = build_random_tensor([*stack, *shape], torch.float8_e4m3fn)
    scales = build_random_tensor([*stack, *(math.ceil(size / side) for size, side in zip(shape, block, strict=True))])
    expanded_scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[
        ..., : shape[0], : shape[1]
    ]
    lazy = dequantize_fp8(TorchTensor(codes), generate_source(data.draw, scales), block, FLOAT32, "w")
    assert_reads_match(data.draw, lazy, codes.float() * expanded_scales)


@given(st.data(), st.integers(1, 5), st.integers(1, 8))
def test_adapted_channel_reads_match_torch(data, old_count, new_count):
    weight = build_random_tensor([3, old_count, 2, 2])
    adapted = (
        weight.sum(1, keepdim=True)
        if new_count == 1
        else weight.repeat(1, 8, 1, 1)[:, :new_count] * (old_count / new_count)
    )
    with patch_size_limits(data.draw):
        lazy, _ = shape_adaptation.adapt_input_channels(generate_source(data.draw, weight), TorchTensor(adapted), "w")
        assert_reads_match(data.draw, lazy, adapted)


@given(st.data())
def test_packed_complex128_reads_as_raw_bytes(data):
    tensor = torch.randn(5, dtype=torch.complex128)
    assert_reads_match(data.draw, to_packable_tensor(TorchTensor(tensor)), tensor.view(torch.uint8))
