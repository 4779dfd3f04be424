"""The formats of distributed checkpoints. Their readers and writer are imported on first use."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ckptsurgeon.contents.directory import Component, DirectoryInfo
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats.dcp.file_names import DCP_METADATA, is_dcp_file
from ckptsurgeon.formats.distributed.file_names import (
    find_dcp_directories,
    find_zero_steps,
    group_model_rank_files,
    has_consolidated_weights,
)
from ckptsurgeon.formats.format import Format
from ckptsurgeon.formats.huggingface.file_names import RANK_SHARD, has_weights_files
from ckptsurgeon.formats.huggingface.weights_files import open_optimizer_files
from ckptsurgeon.storage import json_files
from ckptsurgeon.storage.location import Location, LocationReader
lazy from ckptsurgeon.formats.dcp import reader as dcp_reader
lazy from ckptsurgeon.formats.distributed import dcp_writer, dtensor_reader, safetensors_reader, zero_reader

_MEGATRON_METADATA = "metadata.json"


def _has_per_rank_dcp_metadata(location: Location) -> bool:
    files = location.files
    return any(
        f"{directory}{DCP_METADATA}" not in files and f"{directory}__0{DCP_METADATA}" in files
        for directory in find_dcp_directories(files)
    )


def _is_megatron_dcp(location: Location) -> bool:
    """Whether `location` has a metadata.json that names Megatron's backend. Only some versions write common.pt."""
    files = location.files
    if DCP_METADATA not in files or _MEGATRON_METADATA not in files:
        return False
    try:
        return "sharded_backend" in json_files.read_json_object(files[_MEGATRON_METADATA]())
    except SurgeryError:  # another program wrote a file of that name
        return False


def _read_megatron_dcp(location: Location) -> Index:
    """Read the DCP checkpoint at `location`, and exclude Megatron's other files from every output.

    With those files, Megatron would appear able to resume from the output.
    """
    other_files = {name: opener for name, opener in location.files.items() if not is_dcp_file(name, "")}
    directory = DirectoryInfo([Component()], {}, is_pretrained=False, external_files=other_files)
    return replace(_read_dcp(location), directory=directory)


def _has_safetensors_rank_shards(location: Location) -> bool:
    other_names = [name for name in location.files if not RANK_SHARD.fullmatch(name)]
    return len(other_names) < len(location.files) and not has_weights_files(other_names)


def _has_rank_files(location: Location) -> bool:
    """Whether `location` has a model file for every rank from 0 on, or a rank file that contains a DTensor.

    A matching name is not sufficient: `lora_rank8.pt` is not the file of a rank.
    """
    groups = group_model_rank_files(location.files)
    if not groups or has_consolidated_weights(location.files):
        return False
    for names_by_rank in groups.values():
        has_all_ranks = len(names_by_rank) > 1 and len(names_by_rank) == max(names_by_rank) + 1
        first_name = names_by_rank[min(names_by_rank)]
        if has_all_ranks or dtensor_reader.has_dtensors(location.files[first_name]):
            return True
    return False


def _read_dcp(location: Location) -> Index:
    index = dcp_reader.read_directory(location, find_dcp_directories(location.files))
    return replace(index, directory=index.directory and open_optimizer_files(index.directory))


def _build_directory_format(
    name: str, recognizes: Callable[[Location], object], read: LocationReader, **fields: Any
) -> Format:
    return Format(
        name,
        recognizes=lambda location: bool(recognizes(location)),
        read=lambda location: replace(read(location), format=name),
        is_directory=True,
        **fields,
    )


FORMATS = [
    _build_directory_format(
        "Megatron DCP folder",
        _is_megatron_dcp,
        _read_megatron_dcp,
        read_only_as="a Megatron checkpoint, whose master weights and optimizer state cannot be updated for an edit",
        records_ties=False,
    ),
    _build_directory_format(
        "DCP folder without collectives",
        _has_per_rank_dcp_metadata,
        _read_dcp,
        read_only_as="a DCP directory that was saved without collectives, in which each rank may have its own values",
        records_ties=False,
    ),
    _build_directory_format(
        "DCP folder",
        lambda location: find_dcp_directories(location.files),
        _read_dcp,
        write=lambda index, request: dcp_writer.plan_directory(index, request),
        prepare=lambda index: dcp_writer.remove_config(index),
        option="dcp",
        records_ties=False,
    ),
    _build_directory_format(
        "safetensors folder of ranks",
        _has_safetensors_rank_shards,
        lambda location: safetensors_reader.read_directory(location),
        read_only_as="a directory with safetensors files for each rank, which can be read but not written",
        records_ties=False,
    ),
    _build_directory_format(
        "ZeRO folder",
        lambda location: find_zero_steps(location.files),
        lambda location: zero_reader.read_directory(location, find_zero_steps(location.files)),
        read_only_as="a DeepSpeed ZeRO directory, which can be read but not written",
    ),
    _build_directory_format(
        "folder of ranks",
        _has_rank_files,
        lambda location: dtensor_reader.read_directory(location),
        read_only_as="a directory with a file for each rank, which can be read but not written",
    ),
]
