"""Directories from torch's `HuggingFaceStorageWriter(save_distributed=True)`: each rank's blocks, and no index."""

from collections import defaultdict

from ckptsurgeon import limits
from ckptsurgeon.contents.directory import Component, DirectoryInfo
from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.contents.tie_inference import mark_inferred_ties
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.formats import safetensors
from ckptsurgeon.formats.huggingface.file_names import CONFIG_FILE, RANK_SHARD
from ckptsurgeon.formats.huggingface.weights_files import open_optimizer_files, parse_files
from ckptsurgeon.formats.rank_files import find_rank_files
from ckptsurgeon.formats.saved_offsets import SHARDING_INFO, parse_saved_offsets
from ckptsurgeon.storage import json_files
from ckptsurgeon.storage.location import Location
from ckptsurgeon.tensors.blocks import BlockTensor, is_exact_cover
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.text import format_count

type _Block = tuple[Shape, LazyTensor]  # its offsets in the global tensor, and its data


def read_directory(location: Location) -> Index:
    files = location.files
    label = location.address
    shard_names = sorted(filter(RANK_SHARD.fullmatch, files))
    headers = parse_files(safetensors.read_header, [files[name]() for name in shard_names])
    blocks_by_name: dict[str, list[_Block]] = defaultdict(list)
    for header in headers:
        offsets = parse_saved_offsets(header.metadata, header.source.path)
        for name, data in header.tensors.items():
            blocks_by_name[name].append((offsets.get(name, (0,) * len(data.shape)), data))
    limits.validate_limit(len(blocks_by_name), limits.MAX_ENTRIES, "entries", label)
    # The files record neither the world size nor the global shapes, so only the user can notice a missing last rank.
    rank_count = len(find_rank_files(shard_names, RANK_SHARD))
    index = Index(
        {name: TensorEntry(_join_blocks(name, blocks, label)) for name, blocks in blocks_by_name.items()},
        label,
        metadata={key: text for key, text in headers[0].metadata.items() if key != SHARDING_INFO},
        directory=open_optimizer_files(
            DirectoryInfo([Component(weight_files=shard_names)], files, is_pretrained=False)
        ),
        config=json_files.read_json_object(files[CONFIG_FILE]()) if CONFIG_FILE in files else None,
        report=Report(notes=[f"the tensors are joined from the files of {format_count(rank_count, 'rank')}"]),
    )
    mark_inferred_ties(index)
    return index


def _join_blocks(name: str, blocks: list[_Block], label: str) -> LazyTensor:
    first_block = blocks[0][1]
    dimension_count = len(first_block.shape)
    has_one_dtype = all(data.dtype is first_block.dtype for _, data in blocks)
    if has_one_dtype and all(len(offsets) == len(data.shape) == dimension_count for offsets, data in blocks):
        nonempty_blocks = [block for block in blocks if block[1].size] or blocks[:1]
        shape = tuple(
            max(offsets[dim] + data.shape[dim] for offsets, data in nonempty_blocks) for dim in range(dimension_count)
        )
        if is_exact_cover(shape, nonempty_blocks):
            return (
                nonempty_blocks[0][1]
                if len(nonempty_blocks) == 1
                else BlockTensor(first_block.dtype, shape, nonempty_blocks)
            )
        cause = f"they overlap or leave gaps in the shape {shape}"
    elif not has_one_dtype:
        cause = f"expected one dtype, but got {', '.join(sorted({data.dtype.name for _, data in blocks}))}"
    else:
        counts = sorted({len(sizes) for offsets, data in blocks for sizes in (offsets, data.shape)})
        cause = f"expected one number of dimensions in all shapes and offsets, but got {counts}"
    raise SurgeryError(
        f"The ranks' blocks of {escape_control_characters(name)} in {label} do not form one tensor: {cause}.",
        "Copy the files of all ranks into the directory, and remove any that belong to another run.",
    )
