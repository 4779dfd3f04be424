"""The table of formats, with look-ups by a checkpoint's content and by an output's path."""

import difflib
import os
from collections.abc import Collection, Mapping

from ckptsurgeon.contents import gguf_layouts
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError, format_option
from ckptsurgeon.formats import safetensors
from ckptsurgeon.formats.archives import table as archives
from ckptsurgeon.formats.distributed import table as distributed
from ckptsurgeon.formats.format import Format, OutputFormat, detect_format
from ckptsurgeon.formats.huggingface import reader as huggingface
from ckptsurgeon.formats.snapshot import reader as snapshot
from ckptsurgeon.formats.torch import legacy_file, zip_file
from ckptsurgeon.storage.paths import get_address_path, redact_address
from ckptsurgeon.storage.reading import read_address
lazy from ckptsurgeon.formats.gguf import reader as gguf

_GGUF_FORMAT = Format(
    gguf_layouts.FORMAT_NAME,
    recognizes=lambda location: location.first_bytes.startswith(b"GGUF"),
    read=lambda location: gguf.read_file(location),  # the lambda defers the import
    read_only_as="a GGUF file, which can be read but not written",
)

FORMATS = [  # the first that recognises a location reads it
    *distributed.FORMATS,
    snapshot.FORMAT,
    huggingface.SAFETENSORS_FORMAT,  # recognises any directory, so the other directory formats precede it
    huggingface.TORCH_FORMAT,
    _GGUF_FORMAT,  # before safetensors: its tensor count may look like the start of a JSON header
    safetensors.FORMAT,  # before torch's: its first bytes are a length, which may look like a zip or a pickle
    *archives.FORMATS,
    zip_file.FORMAT,  # recognises any other zip
    zip_file.TORCHSCRIPT_FORMAT,
    legacy_file.FORMAT,
    legacy_file.PICKLE_FORMAT,  # after torch's zip, so that it overrides that format for the suffix .pkl
]

_MISSPELLING_SIMILARITY = 0.75  # the `difflib` ratio from which a suffix counts as a misspelling of a known one
_UNSUPPORTED_SUFFIXES = (
    *(".ggml", ".onnx", ".h5", ".keras", ".msgpack", ".npy", ".npz", ".pb", ".tflite", ".engine", ".mlmodel"),
    *(".gz", ".tgz", ".json", ".txt", ".pickle", ".torch", ".st", ".sft"),
)


def open_address(address: str) -> Index:
    return read_address(address, lambda location: detect_format(location, FORMATS).read(location))


def get_format(name: str) -> Format:
    return next(candidate for candidate in FORMATS if candidate.name == name)


def select_output_format(path: str, option: OutputFormat | None = None) -> Format:
    """Return the format that `option` names, or else the one that the suffix of `path` selects."""
    if path in ("", "-"):
        raise SurgeryError(
            f"Cannot write to {path!r}: the output path cannot be empty or standard output.",
            "Pass the path of a file or a directory.",
        )
    formats_by_suffix = {suffix: candidate for candidate in FORMATS for suffix in candidate.suffixes}
    inner_path = get_address_path(path)
    label = redact_address(path)
    is_directory = inner_path.endswith(("/", os.sep)) or os.path.isdir(label)
    suffix = "/" if is_directory else os.path.splitext(inner_path)[1].lower()
    if option is not None:
        return _get_format_by_option(option, label, is_file=not is_directory and suffix in formats_by_suffix)
    if suffix in formats_by_suffix:
        return formats_by_suffix[suffix]
    if suffix == ".gguf":
        raise SurgeryError(
            f"The suffix of {label} names no format that can be written: GGUF files can only be read.",
            "Write a Hugging Face directory with a trailing /, then run llama.cpp's convert_hf_to_gguf.py on it.",
        )
    if suffix in _UNSUPPORTED_SUFFIXES or _is_misspelled_suffix(suffix, formats_by_suffix):
        raise _build_suffix_error(label, formats_by_suffix)
    return formats_by_suffix["/"]  # a name with any other suffix, such as Qwen2.5-7B, is a directory


def _is_misspelled_suffix(suffix: str, known_suffixes: Collection[str]) -> bool:
    is_anagram = sorted(suffix) in map(sorted, known_suffixes)
    return is_anagram or bool(difflib.get_close_matches(suffix, known_suffixes, 1, cutoff=_MISSPELLING_SIMILARITY))


def _build_suffix_error(label: str, formats_by_suffix: Mapping[str, Format]) -> SurgeryError:
    # Archives are not suggested, since one can be written only from an archive.
    suffixes = [
        suffix for suffix, candidate in formats_by_suffix.items() if suffix != "/" and candidate not in archives.FORMATS
    ]
    return SurgeryError(
        f"The suffix of {label} names no format that can be written.",
        f"Use one of {', '.join(suffixes)}, or a trailing / for a Hugging Face directory.",
    )


def _get_format_by_option(option: OutputFormat, label: str, *, is_file: bool) -> Format:
    formats_by_option = {candidate.option: candidate for candidate in FORMATS if candidate.option}
    if option not in formats_by_option:
        raise SurgeryError(
            f"format cannot be {option!r}.",
            f"Use {', '.join(formats_by_option)}, or omit it to select the format by the output's suffix.",
        )
    if is_file:
        raise SurgeryError(
            f"{label} has the suffix of a file, but {format_option('format', option)} writes a directory.",
            "End the output's path with a /.",
        )
    return formats_by_option[option]
