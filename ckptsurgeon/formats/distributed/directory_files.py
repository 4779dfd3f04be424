"""Attaching a directory's config and other files to the index that was joined from the files of its ranks."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ckptsurgeon.contents.directory import Component, DirectoryInfo
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.formats.huggingface.file_names import CONFIG_FILE, is_training_file
from ckptsurgeon.storage import json_files
from ckptsurgeon.storage.location import DirectoryFiles


def attach_directory_files(
    index: Index, files: DirectoryFiles, sharded_state: Collection[str], notes: Sequence[str]
) -> Index:
    """Return `index` as the model of a directory whose other `files` may include its config and its tokenizer.

    No output includes the files in `sharded_state`, or the other training files, which are useless without them.
    """
    state_names = dict.fromkeys([*sharded_state, *filter(is_training_file, files)])
    model_files = {name: opener for name, opener in files.items() if name not in state_names}
    directory = DirectoryInfo([Component()], model_files, is_pretrained=False, sharded_state_files=list(state_names))
    config = json_files.read_json_object(files[CONFIG_FILE]()) if CONFIG_FILE in files else None
    return replace(index, directory=directory, config=config, report=Report(notes=list(notes)))
