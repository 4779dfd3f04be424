"""Repacking an archive with its edited checkpoints and all its other members."""

import copy
import posixpath
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import IO, Any, cast

from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError, build_corruption_error, escape_control_characters, format_option
from ckptsurgeon.formats import safetensors
from ckptsurgeon.formats.archives.members import normalize_path, open_compressor, write_temporary_file
from ckptsurgeon.formats.archives.origin import ArchiveOrigin, CheckpointMember, get_archive
from ckptsurgeon.formats.concatenation import compute_file_size, concatenate_files
from ckptsurgeon.formats.format import SaveRequest
from ckptsurgeon.formats.pickles.containers import get_mapping_items
from ckptsurgeon.formats.pickles.nesting import PickleGraph, build_pickle_graph
from ckptsurgeon.formats.torch import legacy_file, writers, zip_file
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.storage.planned_save import PlannedSave
from ckptsurgeon.storage.streaming import iter_output_bytes
from ckptsurgeon.storage.writer import Output, plan_raw_file
from ckptsurgeon.tensors.byte_sources import ByteRange, ByteSource, SourceReader

_KINDS_BY_SUFFIX = {".nemo": "tar", ".zip": "zip"}
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_MEMBER_FORMATS = (
    safetensors.FORMAT.name,
    zip_file.FORMAT.name,
    legacy_file.FORMAT.name,
    legacy_file.PICKLE_FORMAT.name,
)
_OTHER_FORMAT_ADVICE = "Save it as a .pth or .safetensors file, or as a directory."


def plan_archive(index: Index, request: SaveRequest) -> PlannedSave:
    archive = _get_input_archive(index, request)
    _validate_repackable_archive(index, archive, request)
    members = _plan_members(index, archive)
    if archive.kind == "tar":
        output = _plan_tar(archive.source, members)
    elif archive.kind == "zip":
        output = plan_raw_file(write_temporary_file(partial(_write_zip, archive.source, members), request.path, "pack"))
    else:
        output = members[""]
    if archive.compression:  # the compressed size cannot be known in advance
        compress = partial(_write_compressed_output, archive.compression, output)
        output = plan_raw_file(write_temporary_file(compress, request.path, "pack"))
    member_formats = [member.content.format for member in archive.checkpoints.values()]
    stores_metadata = member_formats in ([safetensors.FORMAT.name], [zip_file.FORMAT.name])
    stored_entries = _get_storable_entry_names(index, archive)
    return PlannedSave(
        request.path,
        {"": output},
        stored_entries=stored_entries,
        stores_metadata=stores_metadata,
        accounted_files=archive.other_files,
    )


def _get_storable_entry_names(index: Index, archive: ArchiveOrigin) -> set[str]:
    """Return the names in `index`, except for non-tensor values in a safetensors member, which cannot store them."""
    safetensors_prefixes = tuple(
        f"{key}." if len(archive.checkpoints) > 1 else ""
        for key, member in archive.checkpoints.items()
        if member.content.format == safetensors.FORMAT.name
    )
    return {name for name in index.entries if name in index.tensors or not name.startswith(safetensors_prefixes)}


def _get_input_archive(index: Index, request: SaveRequest) -> ArchiveOrigin:
    archive = get_archive(index)
    expected_kind = _KINDS_BY_SUFFIX.get(posixpath.splitext(request.path)[1].lower())
    if archive is None or (not request.in_place and expected_kind not in (None, archive.kind)):
        actual = "not an archive" if archive is None or archive.kind == "file" else f"a {archive.kind} archive"
        raise SurgeryError(
            f"{request.path} would be a {expected_kind} archive, "
            f"which can be written only from an input of the same type, but {index.label} is {actual}.",
            _OTHER_FORMAT_ADVICE,
        )
    return archive


def _validate_repackable_archive(index: Index, archive: ArchiveOrigin, request: SaveRequest) -> None:
    for path, content in archive.checkpoints.values():
        if content.format not in _MEMBER_FORMATS:
            raise SurgeryError(
                f"{escape_control_characters(path) or 'The checkpoint'} in {index.label} cannot be repacked: "
                f"it is a {content.format}.",
                f"{_OTHER_FORMAT_ADVICE} "
                "To keep the other files, unpack the archive and edit that checkpoint in place.",
            )
    configs = [name for name in archive.other_files if name.endswith(_CONFIG_SUFFIXES)]
    if configs and index.shapes != index.original.shapes and not request.keep_config:
        raise SurgeryError(
            "The edits change names or shapes, "
            f"which {format_name_list(configs)} in {index.label} may no longer describe.",
            f"Use {format_option('keep_config')} to copy it unchanged, and update it yourself if necessary.",
        )


def _plan_members(index: Index, archive: ArchiveOrigin) -> dict[str, Output]:
    """Plan the new content of each checkpoint, by its path in the archive."""
    if len(archive.checkpoints) == 1:
        ((path, content),) = archive.checkpoints.values()
        return {path: _plan_checkpoint(replace(index, format=content.format))}
    graph = build_pickle_graph(index)
    roots = dict(get_mapping_items(graph.root))
    if roots.keys() != archive.checkpoints.keys():
        raise SurgeryError(
            f"To repack {index.label}, the top-level names must remain {', '.join(archive.checkpoints)}, "
            f"but got {format_name_list([str(key) for key in roots]) if roots else 'none'}.",
            _OTHER_FORMAT_ADVICE,
        )
    return {
        member.path: _plan_nested_checkpoint(index, key, member, PickleGraph(roots[key], graph.replacements))
        for key, member in archive.checkpoints.items()
    }


def _plan_checkpoint(index: Index) -> Output:
    return (
        safetensors.plan_file(index)
        if index.format == safetensors.FORMAT.name
        else writers.plan_file_in_input_format(index)
    )


def _plan_nested_checkpoint(index: Index, key: str, member: CheckpointMember, graph: PickleGraph) -> Output:
    content = member.content
    if content.format != safetensors.FORMAT.name:
        return writers.get_graph_planner(content)(graph, content.layout.pickle_protocol if content.layout else 2)
    prefix = f"{key}."
    entries = {name.removeprefix(prefix): entry for name, entry in index.entries.items() if name.startswith(prefix)}
    return safetensors.plan_file(replace(content, entries=entries))


def _plan_tar(source: ByteSource, members: Mapping[str, Output]) -> Output:
    """Plan a copy of the tar file `source`, with new headers and data for `members`."""
    with tarfile.open(fileobj=cast(Any, SourceReader(source)), mode="r:") as archive:
        headers = archive.getmembers()
    outputs = []
    copied_size = 0
    for header in headers:
        content = members.get(normalize_path(header.name))
        if content:
            size = compute_file_size(content)
            outputs.append(plan_raw_file(ByteRange(source, copied_size, header.offset - copied_size)))
            outputs += [plan_raw_file(_encode_tar_header(header, size)), content]
            outputs.append(plan_raw_file(bytes(_compute_tar_padding(size))))
            copied_size = header.offset_data + header.size + _compute_tar_padding(header.size)
    outputs.append(plan_raw_file(ByteRange(source, copied_size, source.size - copied_size)))
    return concatenate_files(outputs)


def _compute_tar_padding(size: int) -> int:
    """Return the number of bytes that extend `size` to a multiple of the tar block size."""
    return -size % tarfile.BLOCKSIZE


def _encode_tar_header(old_header: tarfile.TarInfo, size: int) -> bytes:
    """Encode `old_header` as the header of a regular file of `size` bytes.

    A link becomes a regular file, so that its target is unchanged for other links.
    """
    header = copy.copy(old_header)
    header.size = size
    header.type = tarfile.REGTYPE
    header.linkname = ""
    header.pax_headers = {key: text for key, text in header.pax_headers.items() if key not in ("size", "linkpath")}
    return header.tobuf()


def _write_zip(source: ByteSource, members: Mapping[str, Output], file: IO[bytes]) -> None:
    try:
        with zipfile.ZipFile(cast(Any, _SeekableCursor(source))) as old_archive, zipfile.ZipFile(file, "w") as archive:
            archive.comment = old_archive.comment
            for old_header in old_archive.infolist():
                header = copy.copy(old_header)
                content = members.get(normalize_path(header.filename))
                header.file_size = compute_file_size(content) if content else header.file_size
                with archive.open(header, "w") as destination:
                    if content:
                        destination.writelines(iter_output_bytes(content, lambda _: None))
                    else:
                        shutil.copyfileobj(old_archive.open(old_header), destination)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise build_corruption_error(source.path, f"one of its members cannot be read ({error})") from error


class _SeekableCursor(SourceReader):
    def seekable(self) -> bool:
        return True


def _write_compressed_output(compression: bytes, output: Output, file: IO[bytes]) -> None:
    with open_compressor(compression, file) as stream:
        for chunk in iter_output_bytes(output, lambda _: None):
            stream.write(chunk)
