"""Reading the checkpoints in an archive. Several of them form one index, with their file names as prefixes."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from ckptsurgeon import limits
from ckptsurgeon.contents.directory import Component, DirectoryInfo
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats.archives.members import decompress_file, list_tar_members, list_zip_members
from ckptsurgeon.formats.archives.origin import ArchiveOrigin, CheckpointMember, attach_archive, get_archive
from ckptsurgeon.formats.distributed import table as distributed
from ckptsurgeon.formats.format import Format, detect_format
from ckptsurgeon.formats.huggingface.file_names import (
    CONFIG_FILE,
    format_truncated_name_list,
    has_weights_files,
    is_shard_index,
    validate_no_unlabelled_shards,
)
from ckptsurgeon.formats.huggingface.reader import SAFETENSORS_FORMAT
from ckptsurgeon.formats.huggingface.weights_files import SHARD_FORMATS, combine_indexes
from ckptsurgeon.libraries.peft_api import ADAPTER_CONFIG
from ckptsurgeon.storage.location import DirectoryFiles, Location
from ckptsurgeon.tensors.byte_sources import ByteSource
from ckptsurgeon.tensors.checksums import ChecksummedSource

_CHECKPOINT_SUFFIX = re.compile(r"\.(pth?|ckpt)(\.tar)?$|\.(bin|safetensors)$")


def read_zip(location: Location) -> Index:
    return _read_archive_index(list_zip_members(location.file), location, "zip")


def read_tar(location: Location) -> Index:
    files = list_tar_members(location.file)
    if {"pickle", "storages", "tensors"}.issubset(files):
        raise SurgeryError(
            f"{location.address} is in torch's tar format of early 2017.",
            "If you trust it, load it with torch.load and save it again.",
        )
    return _read_archive_index(files, location, "tar")


def read_compressed_file(location: Location, formats: Sequence[Format]) -> Index:
    """Read the compressed file `location`, whose content has one of `formats`."""
    content_location = Location(location.raw_address, decompress_file(location.file))
    index = detect_format(content_location, formats).read(content_location)
    archive = get_archive(index) or ArchiveOrigin("file", content_location.file, {"": CheckpointMember("", index)})
    return attach_archive(index, replace(archive, compression=location.first_bytes[:1]))


def _read_archive_index(files: DirectoryFiles, location: Location, kind: Literal["tar", "zip"]) -> Index:
    label = location.address
    opened_files: dict[str, ByteSource] = {}

    def open_member(name: str) -> ByteSource:
        return opened_files.setdefault(name, files[name]())

    validate_no_unlabelled_shards(files, label)
    checkpoints = dict(_iter_checkpoints({name: partial(open_member, name) for name in files}, label, 0))
    if not checkpoints:
        raise _build_no_checkpoint_error(list(files), label)
    paths = list(checkpoints)
    members = {
        prefix: CheckpointMember(path, checkpoints[path])
        for prefix, path in zip(_derive_prefixes(paths), paths, strict=True)
    }
    index = combine_indexes({prefix: member.content for prefix, member in members.items()}, label)
    checksums = [source for source in opened_files.values() if isinstance(source, ChecksummedSource)]
    if index.directory:  # the only checkpoint is a directory, which accounts for its own files
        directory = f"{paths[0]}/".lstrip("/")
        other_files = {name: opener for name, opener in files.items() if not name.startswith(directory)}
    else:
        other_files = {name: opener for name, opener in files.items() if name not in opened_files}
    directory_info = index.directory or DirectoryInfo([Component()], {}, is_pretrained=False)
    directory_info = replace(directory_info, external_files={**directory_info.external_files, **other_files})
    index = replace(index, directory=directory_info, checksums=[*index.checksums, *checksums])
    return attach_archive(index, ArchiveOrigin(kind, location.file, members, list(other_files)))


def _build_no_checkpoint_error(names: Sequence[str], label: str) -> SurgeryError:
    contents = f": it contains {format_truncated_name_list(names)}" if names else ""
    return SurgeryError(f"{label} is an archive without a checkpoint{contents}.", "Check the path.")


def _iter_checkpoints(files: DirectoryFiles, label: str, depth: int) -> Iterator[tuple[str, Index]]:
    """Yield the path and the index of each outermost file or directory in `files` that is a checkpoint."""
    limits.validate_limit(depth, limits.MAX_NESTING_DEPTH, "levels of directories", label)
    directory = Location(label, files=files)
    directory_format = _detect_directory_format(directory)
    if directory_format:
        yield "", directory_format.read(directory)
        return
    subdirectories: dict[str, dict[str, Callable[[], ByteSource]]] = defaultdict(dict)
    for name, opener in files.items():
        subdirectory, separator, relative_name = name.partition("/")
        if separator:
            subdirectories[subdirectory][relative_name] = opener
        elif _CHECKPOINT_SUFFIX.search(name):
            file = Location(f"{label}/{name}", opener())
            # Many .bin files are not checkpoints. An unreadable file with any other of these suffixes is an error.
            if not name.endswith(".bin") or any(candidate.recognizes(file) for candidate in SHARD_FORMATS):
                yield name, detect_format(file, SHARD_FORMATS).read(file)
    for subdirectory, nested_files in subdirectories.items():
        for path, index in _iter_checkpoints(nested_files, f"{label}/{subdirectory}", depth + 1):
            yield f"{subdirectory}/{path}".rstrip("/"), index


def _detect_directory_format(directory: Location) -> Format | None:
    """Return the format of `directory` if its files form one checkpoint, or else None."""
    for candidate in distributed.FORMATS:
        if candidate.recognizes(directory):
            return candidate
    top_level_names = [name for name in directory.files if "/" not in name]
    has_config_or_index = any(
        name in (CONFIG_FILE, ADAPTER_CONFIG, "model_index.json") or is_shard_index(name) for name in top_level_names
    )
    return SAFETENSORS_FORMAT if has_config_or_index and has_weights_files(directory.files) else None


def _derive_prefixes(paths: Sequence[str]) -> list[str]:
    """Return one name segment for each of `paths`, without its suffix unless two segments would then be equal.

    `policy.optimizer.pth` becomes `policy_optimizer`, so that its names are not nested under `policy`.
    """
    common_directory = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    relative_paths = [path.removeprefix(common_directory).lstrip("/") for path in paths]
    stems = [_CHECKPOINT_SUFFIX.sub("", path) for path in relative_paths]
    for candidates in (stems, relative_paths):
        prefixes = [re.sub(r"[./]", "_", candidate) for candidate in candidates]
        if len(set(prefixes)) == len(prefixes):
            return prefixes
    return relative_paths
