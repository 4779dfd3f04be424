"""Reading a repository from the hub's local cache, when the hub cannot be reached.

The cache contains only the files that were requested earlier. That suffices to read weights, but not to save a complete
directory.
"""

import os
import posixpath
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn, Self

import huggingface_hub as hub
from huggingface_hub import HfUri
from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError

from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.storage import json_files
from ckptsurgeon.storage.atomic_file import write_file_atomically
from ckptsurgeon.storage.file_reader import LocalFile
from ckptsurgeon.storage.local_directories import scan_directory
from ckptsurgeon.storage.location import DirectoryFiles, is_safe_relative_path, select_subdirectory_files
from ckptsurgeon.storage.writer import plan_raw_file

# Matches the parts of a weights file's name that depend on its format and sharding.
_FORMAT_SPECIFIC_PATTERN = re.compile(r"pytorch_|-[0-9]+-of-[0-9]+|\.(safetensors|bin)(\.index\.json)?")
_FILE_NAMES_KEY = "files"  # stored in a cached listing


def save_listing(uri: HfUri, commit: str, file_names: list[str]) -> None:
    """Cache the `file_names` of `commit`. huggingface_hub does so only when it downloads an entire repository."""
    with suppress(OSError):  # the cache may be read-only
        path = _get_listing_path(uri, commit)
        if not os.path.exists(path):
            write_file_atomically(path, plan_raw_file(json_files.dump_json({_FILE_NAMES_KEY: file_names})))


def _get_listing_path(uri: HfUri, commit: str) -> str:
    return os.path.join(hub.cached_assets_path("ckptsurgeon", uri.id, uri.type), os.path.basename(f"{commit}.json"))


def _load_listing(uri: HfUri, commit: str) -> list[str] | None:
    with suppress(CachedRepoTreeNotFoundError):
        return [file.path for file in hub.get_cached_repo_tree(uri.id, repo_type=uri.type, revision=commit)]
    with suppress(OSError, SurgeryError):
        return json_files.read_json_object(LocalFile(_get_listing_path(uri, commit))).get(_FILE_NAMES_KEY)
    return None


class CachedRepository:
    """The cached files of one commit, and openers that raise for the files that the cache lacks."""

    def __init__(self, uri: HfUri, directory: str) -> None:
        self._uri = uri
        self._directory = directory
        self._cached_files = scan_directory(directory).files
        self._listing = _load_listing(uri, os.path.basename(directory))
        self._missing_files = {
            name: partial(self._raise_offline_error, f"{name} of hf://{uri.id} is not in the cache")
            for name in self._listing or ()
            if name not in self._cached_files and is_safe_relative_path(name)
        }

    @classmethod
    def from_uri(cls, uri: HfUri) -> Self | None:
        """Return the cached repository for `uri`, or None if the cache has no snapshot of its revision."""
        try:  # with no file requested, this returns the directory even if it is incomplete
            directory = hub.snapshot_download(
                uri.id, repo_type=uri.type, revision=uri.revision, local_files_only=True, allow_patterns=[]
            )
        except LocalEntryNotFoundError:
            return None
        return cls(uri, directory)

    @property
    def checkpoint_files(self) -> DirectoryFiles:
        """The files to read a checkpoint from. Opening a missing file raises, so that no model is silently omitted.

        Missing configs, and missing weights that are cached in another format, are not listed.
        """
        cached_stems = {_FORMAT_SPECIFIC_PATTERN.sub("", name) for name in self._cached_files}
        files = dict(self._cached_files)
        for name, opener in self._missing_files.items():
            is_cached_in_other_format = _FORMAT_SPECIFIC_PATTERN.sub("", name) in cached_stems
            if not is_cached_in_other_format and posixpath.basename(name) != "config.json":
                files[name] = opener
        return files

    def add_missing_files(self, index: Index) -> Index:
        """Return `index` with every missing file listed in its directory, so that saving such a file raises."""
        if index.directory is None:
            return index
        if self._listing is None:
            problem = f"The cache may lack files of hf://{self._uri.id}, such as its tokenizer"
            opener = partial(self._raise_offline_error, problem)
            missing_files: DirectoryFiles = {f"{part.directory}*": opener for part in index.directory.components}
        else:
            missing_files = select_subdirectory_files(self._missing_files, self._uri.path_in_repo)
        return replace(index, directory=replace(index.directory, files={**index.directory.files, **missing_files}))

    def _raise_offline_error(self, problem: str) -> NoReturn:
        raise SurgeryError(
            f"{problem}, and the hub cannot be reached.",
            f"Try again online. To use only the cached files, open {self._directory} instead.",
        )
