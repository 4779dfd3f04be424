"""Saving an index in any format. All validation precedes the write."""

import os
import re
from collections.abc import Callable
from dataclasses import replace

from ckptsurgeon.contents.approximation import compute_approximations
from ckptsurgeon.contents.changes import ConfigSet
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.errors import SurgeryError, format_option, translate_os_errors
from ckptsurgeon.formats.format import Format, SaveRequest, detect_format
from ckptsurgeon.formats.huggingface.single_file import validate_sibling_files
from ckptsurgeon.formats.huggingface.writer import exclude_output_files
from ckptsurgeon.formats.table import FORMATS, get_format, select_output_format
from ckptsurgeon.propagation.stage import propagate_edits
from ckptsurgeon.storage.local_directories import list_directory
from ckptsurgeon.storage.location import Location
from ckptsurgeon.storage.paths import is_remote, is_same_path, redact_address
from ckptsurgeon.storage.planned_save import validate_writable_path
from ckptsurgeon.validation.conservation import describe_omissions
from ckptsurgeon.validation.loadability import prefer_config_error
from ckptsurgeon.validation.stage import validate_output
from ckptsurgeon.validation.violation import PlannedOutput
lazy from ckptsurgeon.contents.json_encoding import convert_json_to_utf8

_SHARD_SIZE_PATTERN = re.compile(
    r"\s*(?P<number>[0-9]+(?:\.[0-9]+)?)\s*(?:(?P<unit>[kmgt])(?P<binary>i)?)?b?\s*", re.IGNORECASE
)
_EXPONENTS_BY_UNIT = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def save_index(
    index: Index,
    request: SaveRequest,
    *,
    overwrite: bool,
    dry_run: bool,
    progress: Callable[[int, int], None] | None,
) -> Report:
    """Propagate the edits to their dependents, lay out the output, validate it, and write it."""
    path = request.path
    in_place = index.path is not None and os.path.exists(path) and is_same_path(path, index.path)
    output_format = (
        get_format(index.format) if in_place and not request.format else select_output_format(path, request.format)
    )
    if output_format.write is None:
        raise _build_read_only_error(path, output_format)
    if is_remote(path):
        _validate_remote_output(index, redact_address(path), output_format)
    request = request._replace(in_place=in_place)
    with translate_os_errors(f"write {redact_address(path)}"):
        validate_writable_path(path, as_directory=output_format.is_directory, overwrite=overwrite)
        _validate_directory_format(path, output_format)
        notes = [] if output_format.is_directory else _validate_file_output(index, request)
        index = exclude_output_files(index, request)
        input_directory = index.directory
        index = _propagate_edits(output_format.prepare(index), request, as_directory=output_format.is_directory)
        planned_save = output_format.write(index, request)
        source = index if index.directory is not None else replace(index, directory=input_directory)
        output = PlannedOutput(request, output_format, planned_save, source)
        validate_output(index, output)
        notes += describe_omissions(index, output)
        planned_save.validate_files(index.input_stamps, overwrite=overwrite, in_place=in_place)
        retained = compute_approximations(index.changes)
        if dry_run:
            planned_save.verify_data()
        else:
            planned_save.write_files(progress)
    return replace(
        index.report,
        title=f"{index.label} -> {redact_address(path)}",
        written=index.report.written or list(index.tensors),
        retained=retained,
        notes=[*index.report.notes, *planned_save.notes, *notes],
        dry_run=dry_run,
    )


def _propagate_edits(index: Index, request: SaveRequest, *, as_directory: bool) -> Index:
    if as_directory:
        index = convert_json_to_utf8(index)
    with prefer_config_error(index, checks_config=as_directory and not request.keep_config):
        return propagate_edits(
            index,
            as_directory,
            optimizer=request.optimizer,
            weights_only=request.weights_only,
            keep_config=request.keep_config,
        )


def _validate_remote_output(index: Index, address: str, output_format: Format) -> None:
    """Reject an output that is unsafe on a remote store, which has neither locks nor atomic multi-file writes."""
    if address.startswith("hf://"):
        raise SurgeryError(
            f"{address} is on the Hugging Face Hub, where ckptsurgeon is read-only.",
            "Save it locally, then run `hf upload`.",
        )
    if output_format.is_directory:
        raise SurgeryError(
            f"{address} would be a directory, and only a single file can be written to a remote address.",
            "End the address in .safetensors or .pth, or write the directory locally and upload it.",
        )
    if address == index.label:
        raise SurgeryError(f"{address} is remote, and cannot be changed in place.", "Write to another address.")


def _validate_directory_format(path: str, output_format: Format) -> None:
    """Raise if `path` is a checkpoint directory that is not in `output_format`.

    It would then contain two checkpoints, and a loader might read the old one.
    """
    if os.path.isdir(path):
        directory_formats = [candidate for candidate in FORMATS if candidate.is_directory]
        existing_format = detect_format(Location(path, files=list_directory(path)), directory_formats)
        if existing_format.write is None:
            raise _build_read_only_error(path, existing_format)
        if existing_format.option not in (None, output_format.option):
            raise SurgeryError(
                f"{path} is a {existing_format.name}, but the output format is {output_format.name}.",
                f"Use {format_option('format', existing_format.option)}, or write to another path.",
            )


def _validate_file_output(index: Index, request: SaveRequest) -> list[str]:
    """Reject shards and an edited config, which a single file cannot store. Return notes for the report."""
    if request.shard_size is not None or index.has_change(ConfigSet):
        subject = "Sharding" if request.shard_size is not None else "An edited config"
        raise SurgeryError(
            f"{subject} requires a directory, but {request.path} is a single file.", "End the output's path with a /."
        )
    return validate_sibling_files(index, request)


def _build_read_only_error(path: str, existing_format: Format) -> SurgeryError:
    return SurgeryError(f"{path} is {existing_format.read_only_as}.", "Write to another path.")


def parse_shard_size(size: int | str | None) -> int | None:
    """Return `size` in bytes. Units are as in transformers: 5GB is 5e9 bytes, and 5GiB is 5 * 2**30."""
    if size is None:
        return None
    match = _SHARD_SIZE_PATTERN.fullmatch(str(size))
    nbytes = 0
    if match is not None:
        unit_base = 1024 if match["binary"] else 1000
        exponent = _EXPONENTS_BY_UNIT[(match["unit"] or "").lower()]
        nbytes = int(float(match["number"]) * unit_base**exponent)
    if not nbytes:
        raise SurgeryError(
            f"{size!r} is not a shard size: expected at least 1 byte, as a number with an optional unit.",
            "Specify a size such as 500MB or 5GB, or a positive number of bytes.",
        )
    return nbytes
