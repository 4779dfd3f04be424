"""The files of a checkpoint's directory that contain tensors other than its weights, for `check` and `diff`."""

from collections.abc import Callable
from functools import partial

from ckptsurgeon.contents.index import Index
from ckptsurgeon.formats.huggingface.file_names import get_weights_family, is_training_file
from ckptsurgeon.formats.huggingface.weights_files import WEIGHTS_SUFFIXES, open_weights_file

type IndexOpener = Callable[[], Index]


def find_optimizer_files(index: Index) -> dict[str, IndexOpener]:
    """Return the directory's optimizers by file name, with the edits that have been propagated to them."""
    directory = index.directory
    if directory is None:
        return {}
    edited = {name: partial(directory.edited_optimizers.__getitem__, name) for name in directory.edited_optimizers}
    return {**directory.optimizer_files, **edited}


def find_other_tensor_files(index: Index) -> dict[str, IndexOpener]:
    """Return the training files, and the other top-level files that may contain tensors, such as an adapter.

    The weights in other formats and the checkpoints in subdirectories are separate checkpoints, and are omitted.
    """
    directory = index.directory
    if directory is None:
        return {}
    weight_files = {path for part in directory.components for path in part.weight_paths}
    families = {part.file_stem for part in directory.components}
    openers: dict[str, IndexOpener] = {}
    for name, opener in directory.files.items():
        is_other_top_level_file = "/" not in name and get_weights_family(name) not in families
        may_contain_tensors = name.endswith(WEIGHTS_SUFFIXES) and name not in weight_files
        if may_contain_tensors and (is_training_file(name) or is_other_top_level_file):
            openers[name] = partial(open_weights_file, opener)
    return openers | find_optimizer_files(index)
