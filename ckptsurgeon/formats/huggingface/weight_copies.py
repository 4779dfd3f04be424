"""Finding the files of a directory that an edit makes stale: copies of its weights, and optimizer state."""

import math
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ckptsurgeon.contents.components import get_component_index
from ckptsurgeon.contents.directory import DirectoryInfo
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.roles import OPTIMIZER_ROLES, Role
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats.dcp.file_names import DCP_METADATA
from ckptsurgeon.formats.huggingface.file_names import RANK_SHARD, get_weights_family, is_shard_index, is_training_file
from ckptsurgeon.formats.huggingface.weights_files import WEIGHTS_SUFFIXES, open_weights_file
from ckptsurgeon.libraries.peft_api import ADAPTER_CONFIG
from ckptsurgeon.storage.location import Location, select_subdirectory_files
from ckptsurgeon.tensors.lazy import Shape
lazy from ckptsurgeon.formats.dcp import reader as dcp_reader

_EXPORT_FILE = re.compile(
    r".*\.(gguf|ggml|onnx(_data\w*|\.data)?|tflite|nemo|mlmodel|pte|snapshot\.json)"
    r"|(.*/)?(consolidated[^/]*\.(safetensors|pth|json)|[^/]*model[^/]*\.(h5|keras|msgpack|ot|pb)|openvino_\w+\.(bin|xml))"
    rf"|(.*/)?{RANK_SHARD.pattern}"
)
_COPY_DIRECTORY = re.compile(r"checkpoint-[0-9]+|original|onnx|openvino|coreml|.*\.(snapshots|mlpackage)")


class TensorFiles(NamedTuple):
    """Groups of files, by the name to report: a file's own name, or its subdirectory's name, as "name/"."""

    weight_copies: dict[str, list[str]]
    optimizers: dict[str, list[str]]  # optimizer state without weights, in files whose names are not recognised


def find_tensor_files(opened: Index, directory: DirectoryInfo) -> TensorFiles:
    """Find the copies of the weights in `opened`, and the optimizer state, among the files of `directory`."""
    families = {(component.directory, component.file_stem) for component in directory.components}
    models = [
        _WeightMatcher(get_component_index(opened, component.original_prefix)) for component in directory.components
    ]
    tensor_files = TensorFiles({}, {})
    for group, names in _group_unclassified_files(directory).items():
        basename = posixpath.basename(group.rstrip("/"))
        parent = group.rstrip("/").removesuffix(basename)
        family = get_weights_family(basename)
        if (parent, family) in families or _is_export_or_earlier_step(group, names):
            tensor_files.weight_copies[group] = names
            continue
        if family == "adapter_model" or group + ADAPTER_CONFIG in directory.files:
            continue
        checkpoints = _open_checkpoints(directory, group, names)
        shapes: dict[str, Shape] = {}
        for checkpoint in checkpoints:
            shapes |= _get_weight_shapes(checkpoint)
        if any(model.is_weights_copy(shapes) for model in models):
            tensor_files.weight_copies[group] = names
        elif not shapes and any(checkpoint.roles.find_names(Role.OPTIMIZER_STATE) for checkpoint in checkpoints):
            tensor_files.optimizers[group] = names
    return tensor_files


def _group_unclassified_files(directory: DirectoryInfo) -> dict[str, list[str]]:
    """Group the files of `directory` that are neither weights nor known training files, as in `TensorFiles`."""
    weights_paths = {path for component in directory.components for path in component.weight_paths}
    model_directories = sorted(
        {component.directory for component in directory.components} | {""}, reverse=True
    )  # deepest first
    groups = defaultdict(list)
    for name in directory.files:
        if name in weights_paths or is_training_file(name):
            continue
        parent = next(prefix for prefix in model_directories if name.startswith(prefix))
        first_segment, separator, _ = name[len(parent) :].partition("/")
        groups[parent + first_segment + separator].append(name)
    for group, names in list(groups.items()):
        if group.endswith("/") and not _is_checkpoint_directory(group, names):
            del groups[group]
            groups.update({name: [name] for name in names})
    return groups


def _is_export_or_earlier_step(group: str, names: Sequence[str]) -> bool:
    has_nested_dcp = any(name.endswith(".distcp") for name in names) and group + DCP_METADATA not in names
    has_copy_name = _COPY_DIRECTORY.fullmatch(posixpath.basename(group.rstrip("/"))) is not None
    return has_nested_dcp or has_copy_name or any(map(_EXPORT_FILE.fullmatch, names))


def _is_checkpoint_directory(subdirectory: str, names: Sequence[str]) -> bool:
    """Whether `subdirectory`, with the files `names`, is one checkpoint or export instead of unrelated files."""
    if _COPY_DIRECTORY.fullmatch(posixpath.basename(subdirectory[:-1])):
        return True
    marker_suffixes = (".snapshot.json", ".distcp", ".mlmodel", "saved_model.pb")
    return any(
        name.endswith(marker_suffixes) or is_shard_index(name) or get_weights_family(posixpath.basename(name))
        for name in names
    )


class _WeightMatcher:
    """Recognises copies of one model's weights by their names and shapes."""

    def __init__(self, model: Index) -> None:
        self._model = model

    @cached_property
    def _tensor_sizes(self) -> Counter[int]:
        return Counter(map(math.prod, _get_weight_shapes(self._model).values()))

    def is_weights_copy(self, shapes: Mapping[str, Shape]) -> bool:
        """Whether most of `shapes` match the model by name, or their sizes match most of the model's elements."""
        if not shapes:
            return False
        tensors = self._model.tensors
        match_count = sum(name in tensors and tensors[name].data.shape == shape for name, shape in shapes.items())
        if 2 * match_count > len(shapes):
            return True
        common_sizes = self._tensor_sizes & Counter(map(math.prod, shapes.values()))
        return 2 * sum(common_sizes.elements()) > sum(self._tensor_sizes.elements())


def _get_weight_shapes(index: Index) -> dict[str, Shape]:
    """Return the shapes in `index`, except for optimizer state, which has the weights' shapes but is not a copy."""
    optimizer_names = index.roles.find_names(*OPTIMIZER_ROLES)
    return {name: shape for name, shape in index.shapes.items() if name not in optimizer_names}


def _open_checkpoints(directory: DirectoryInfo, group: str, names: Sequence[str]) -> list[Index]:
    """Open the checkpoints among the files `names` of `group`."""
    checkpoints = []
    for name in names:
        with suppress(SurgeryError):  # many .bin files are not checkpoints
            if name == group + DCP_METADATA:
                location = Location(group, files=select_subdirectory_files(directory.files, group[:-1]))
                checkpoints.append(dcp_reader.read_directory(location, [""]))
            elif name.lower().endswith(WEIGHTS_SUFFIXES):
                checkpoints.append(open_weights_file(directory.files[name]))
    return checkpoints
