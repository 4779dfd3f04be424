"""The text encoding of a directory's JSON files.

Windows tools write a byte order mark or UTF-16. Both are accepted here, but the Hugging Face libraries read only
plain UTF-8.
"""

import json
import posixpath
import re
from contextlib import suppress
from dataclasses import replace

from ckptsurgeon.contents.directory import DirectoryInfo
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.json_limits import read_json_bytes
from ckptsurgeon.tensors.byte_sources import ByteSource

# Any other JSON file may be the user's own data, in the encoding that the user needs.
_LIBRARY_JSON = re.compile(
    r"(.*(config|index).*|tokenizer|vocab|added_tokens|special_tokens_map|chat_template|modules|trainer_state)\.json"
)
_SIGNATURE_BYTES = 4


def find_library_json_files(directory: DirectoryInfo) -> list[str]:
    """Return the JSON files that a library may read on loading, in the directory and its direct subdirectories."""
    return [
        name for name in directory.files if name.count("/") < 2 and _LIBRARY_JSON.fullmatch(posixpath.basename(name))
    ]


def detect_encoding(source: ByteSource) -> str:
    return json.detect_encoding(source.read(0, min(source.size, _SIGNATURE_BYTES)))


def convert_json_to_utf8(index: Index) -> Index:
    """Return `index` with each file from `find_library_json_files` encoded as plain UTF-8."""
    directory = index.directory
    if directory is None:
        return index
    # The weight files are skipped, since the writer creates a new shard index.
    weight_files = {path for component in directory.components for path in component.weight_paths}
    for name in find_library_json_files(directory):
        if name in weight_files:
            continue
        source = directory.files[name]()
        encoding = detect_encoding(source)
        if encoding != "utf-8":
            with suppress(UnicodeError):  # a file that is not text is copied unchanged
                directory = directory.with_file(name, read_json_bytes(source).decode(encoding).encode())
    return index if directory is index.directory else replace(index, directory=directory)
