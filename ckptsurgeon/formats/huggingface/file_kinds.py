"""Classifying the files of a directory other than its weights, to decide which of them an output may omit."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ckptsurgeon.contents.directory import DirectoryInfo, FileOpener
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats.huggingface.file_names import is_training_file
from ckptsurgeon.formats.huggingface.weight_copies import find_tensor_files

# A file with one of these suffixes is classified without opening it, which would cost a request if it is remote.
_DATA_SUFFIX = re.compile(r".*\.(pth?|ckpt|pkl|pickle|safetensors|distcp|np[yz])", re.IGNORECASE)
_TEXT_SUFFIX = re.compile(r".*\.(jsonl?|txt|ya?ml|toml|jinja|py|sh|csv|tsv|log)", re.IGNORECASE)
_DOCUMENT = re.compile(
    r"(readme|licen[cs]e|notice|copying|citation)([-_.].*)?|\.git\w+|.*\.(md|rst|pdf|html|png|jpe?g|gif|svg|webp|mp4)",
    re.IGNORECASE,
)
_DATA_SIGNATURE = re.compile(
    rb"""
      PK\x03\x04 .{26} [^\0]*? (\.pkl | \.npy | \.pth? | /version | /byteorder)  # a zip, by its first record's name
    | \x80 [\x02-\x05] | L1195  # a pickle, or a legacy torch file
    | .{5} \0\0\0 \s* \{  # safetensors
    | \x93NUMPY
    """,
    re.VERBOSE | re.DOTALL,
)
_SIGNATURE_BYTES = 512
# Trainer pickles its arguments into every model that it publishes. It does not read them when it resumes.
_TRAINER_ARGUMENTS = "training_args.bin"


class FileKinds(NamedTuple):
    """Disjoint lists of files. A subdirectory may be listed instead of its files, as "name/"."""

    weight_copies: list[str]  # the weights in another format, or from another step
    state: list[str]  # other tensors and pickles: optimizers, schedulers, random states, and unknown ones
    training_records: list[str]  # logs and arguments of a training run
    other: list[str]  # configs, tokenizers, documents, ...


def classify_files(opened: Index, directory: DirectoryInfo, files: Mapping[str, FileOpener]) -> FileKinds:
    """Classify `files`, which belong to `directory`. Weight copies are detected by comparison with `opened`."""
    copies = find_tensor_files(opened, replace(directory, files=files)).weight_copies
    copied_names = {name for names in copies.values() for name in names}
    kinds = FileKinds(list(copies), [], [], [])
    for name, opener in files.items():
        if name in copied_names:
            continue
        if name != _TRAINER_ARGUMENTS and _has_tensors_or_pickles(name, opener):
            kinds.state.append(name)
        elif is_training_file(name):
            kinds.training_records.append(name)
        else:
            kinds.other.append(name)
    return kinds


def is_documentation_file(name: str) -> bool:
    """Whether `name` is documentation or a git setting, which no library reads to load the model."""
    return _DOCUMENT.fullmatch(posixpath.basename(name)) is not None


def get_top_level_names(names: Iterable[str]) -> list[str]:
    """Return `names` with each file in a subdirectory replaced by "subdirectory/", without duplicates."""
    return list(dict.fromkeys("".join(name.partition("/")[:2]) for name in names))


def _has_tensors_or_pickles(name: str, opener: FileOpener) -> bool:
    if _DATA_SUFFIX.fullmatch(name):
        return True
    if _TEXT_SUFFIX.fullmatch(name) or is_documentation_file(name):
        return False
    try:
        first_bytes = opener().read(0, _SIGNATURE_BYTES)
    except SurgeryError:  # such as a file that the hub's cache lacks
        return name.endswith(".bin")
    return _DATA_SIGNATURE.match(first_bytes) is not None
