"""The output paths of a batch: template expansion, collision checks and the check for `--skip-existing`."""

import os
import re
from collections.abc import Sequence

import click

from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.storage.paths import get_address_path, is_remote, redact_address, resolve_parent_directory
lazy from ckptsurgeon.formats.huggingface.file_names import CONFIG_FILE, has_weights_files
lazy from ckptsurgeon.formats.table import open_address
lazy from ckptsurgeon.storage.planned_save import is_existing_output
lazy from ckptsurgeon.tensors.checksums import validate_readable

_TEMPLATE_FIELD = re.compile(r"\{(\w*)\}")
_INPUT_ROOTS_KEY = "ckptsurgeon.root"
_LOCAL_SUFFIX = re.compile(r"(?i)(?<=.)(\.(pth?|ckpt)\.tar|\.[a-z]\w*)$")
# A remote address may be a directory with a dot in its name, so only checkpoint suffixes are removed from it.
_REMOTE_SUFFIX = re.compile(r"(?i)(?<=.)(\.(pth?|ckpt)\.tar|\.(safetensors|pth?|ckpt|bin|tar|pkl|nemo|json))$")


def build_output_paths(template: str, files: Sequence[str], flag: str) -> list[str]:
    """Expand `template` for each of `files`, and reject collisions. `flag` names the option in error messages."""
    record_input_roots(files)
    if len(files) > 1 and not _TEMPLATE_FIELD.search(template):
        raise click.UsageError(
            f"With several files, {flag} must contain {{stem}}, {{name}} or {{dir}}, as in {flag} 'out/{{name}}'. "
            f"Got '{escape_control_characters(redact_address(template))}' for {len(files):,} files."
        )
    output_paths = [expand_template(template, file) for file in files]
    validate_no_collisions(files, output_paths)
    return output_paths


def record_input_roots(files: Sequence[str]) -> None:
    """Store the common directories of the local and of the remote `files`, which `{dir}` is relative to."""
    roots: dict[bool, str] = {}
    for is_remote_root in set(map(is_remote, files)):
        directories = [_split_path(file)[0] for file in files if is_remote(file) == is_remote_root]
        roots[is_remote_root] = os.path.commonpath(directories)
    click.get_current_context().meta[_INPUT_ROOTS_KEY] = roots


def _split_path(file: str) -> tuple[str, str]:
    """Return the absolute directory and the base name of a local path or a remote address."""
    path = os.sep + get_address_path(file).lstrip("/") if is_remote(file) else file
    return os.path.split(os.path.abspath(path))


def expand_template(template: str, file: str) -> str:
    """Substitute the fields of `file` into `template`. `record_input_roots` must have been called."""
    directory, name = _split_path(file)
    is_directory = os.path.isdir(file) or file.endswith("/")
    suffix_pattern = _REMOTE_SUFFIX if is_remote(file) else _LOCAL_SUFFIX
    root = click.get_current_context().meta[_INPUT_ROOTS_KEY][is_remote(file)]
    fields = {
        "name": name,
        "stem": name if is_directory else suffix_pattern.sub("", name),
        "dir": os.path.relpath(directory, root),
    }
    if fields["dir"] == os.curdir and not re.search(r"(^|/)\{dir\}/", template):  # `{dir}.pth` must not be `..pth`
        fields["dir"] = os.path.basename(directory)
    for field in _TEMPLATE_FIELD.findall(template):
        if field not in fields:
            raise click.UsageError(
                f"{escape_control_characters(template)} has the unknown field {{{field}}}. "
                "Expected {stem}, {name} or {dir}."
            )
    return _TEMPLATE_FIELD.sub(lambda match: fields[match[1]], template).replace("/./", "/")


def validate_no_collisions(files: Sequence[str], output_paths: Sequence[str]) -> None:
    """Reject two files with the same output path, and an output that would replace another input."""
    input_indices: dict[str, int] = {}
    for file_index, file in enumerate(files):
        input_indices[_normalize_path(file)] = file_index
        input_indices[os.path.realpath(file)] = file_index

    output_indices: dict[str, int] = {}
    for file_index, output_path in enumerate(output_paths):
        file = files[file_index]
        normalized_path = _normalize_path(output_path)
        first_index = output_indices.setdefault(normalized_path, file_index)
        if first_index != file_index:
            first_file = files[first_index]
            hint = _format_collision_hint(first_file, file)
            raise click.UsageError(
                escape_control_characters(f"{first_file} and {file} would both be written to {output_path}. {hint}")
            )
        replaced_index = input_indices.get(normalized_path, file_index)
        is_in_place = output_path is file
        if replaced_index != file_index and not is_in_place:
            message = (
                f"The output for {file} would replace the input {files[replaced_index]}. Write to another directory."
            )
            raise click.UsageError(escape_control_characters(message))


def _format_collision_hint(first_file: str, second_file: str) -> str:
    if is_same_location(first_file, second_file):
        return "Pass each file only once."
    has_same_name = expand_template("{name}", first_file) == expand_template("{name}", second_file)
    field = "{dir}" if has_same_name else "{name}"
    return f"Include {field} in the output path."


def _normalize_path(path: str) -> str:
    """Normalize `path` for comparison. A save replaces a symlink to a file, but resolves one to a directory."""
    if is_remote(path):
        return redact_address(path)
    if os.path.isdir(path):
        return os.path.normcase(os.path.realpath(path))
    return os.path.normcase(resolve_parent_directory(os.path.abspath(path)))


def is_same_location(first_path: str, second_path: str) -> bool:
    return _normalize_path(first_path) == _normalize_path(second_path)


def has_complete_output(input_path: str, output_path: str, *, overwrite: bool) -> bool:
    """Whether `output_path` is a complete checkpoint. Raise if it is incomplete, unless `overwrite` is set."""
    if not is_existing_output(output_path):
        return False
    defect = _find_output_defect(input_path, output_path)
    if defect and not overwrite:
        raise SurgeryError(
            f"{redact_address(output_path)} exists, but is not a complete checkpoint: {defect}",
            "Pass --overwrite to replace it. With --skip-existing, complete outputs are still skipped.",
        )
    return defect is None


def _find_output_defect(input_path: str, output_path: str) -> str | None:
    """Return the reason why `output_path` is incomplete, or None. This reads headers, but no tensor values."""
    try:
        index = open_address(output_path)
        validate_readable((entry.data for entry in index.tensors.values()), undoable=True)
    except SurgeryError as error:
        return str(error).splitlines()[0]
    if os.path.isdir(output_path) and os.path.isfile(os.path.join(input_path, CONFIG_FILE)):
        file_names = os.listdir(output_path)
        if has_weights_files(file_names) and CONFIG_FILE not in file_names:
            return f"it lacks the {CONFIG_FILE} that {input_path} contains."
    return None
