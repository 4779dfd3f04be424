"""Reading DeepSpeed's ZeRO directories as the model's state_dict, with the values of the float32 master weights."""

import math
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.contents.entries import TensorEntry, ValueEntry, create_tie_markers
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.pickle_nodes import TensorNode
from ckptsurgeon.errors import SurgeryError, build_corruption_error, escape_control_characters, translate_parse_errors
from ckptsurgeon.formats.distributed.directory_files import attach_directory_files
from ckptsurgeon.formats.huggingface.file_names import validate_no_unlabelled_shards
from ckptsurgeon.formats.huggingface.weights_files import open_weights_files
from ckptsurgeon.formats.pickles.containers import get_mapping_items
from ckptsurgeon.formats.pickles.flattening import flatten_graph
from ckptsurgeon.formats.pickles.known_types import as_shape, as_size
from ckptsurgeon.formats.rank_files import find_rank_files, validate_ranks
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.storage.location import DirectoryFiles, Location, select_subdirectory_files
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import FLOAT32
from ckptsurgeon.tensors.lazy import JoinedTensor, LazyTensor, Shape, read_through_buffer

_OPTIMIZER_FILE = re.compile(r"(bf16_)?zero_pp_rank_(?P<rank>[0-9]{1,9})_mp_rank_00_optim_states\.pt")
_MODEL_FILE = "mp_rank_00_model_states.pt"
_STAGE_3_MODEL_FILE = re.compile(r"zero_pp_rank_(?P<rank>[0-9]{1,9})_mp_rank_00_model_states\.pt")
_PIPELINE_OR_EXPERT_FILE = re.compile(r"layer_[0-9]+[-_].*model_states\.pt|(expp_rank|expert)_[0-9]+_.*_states\.pt")
_LATEST_FILE = "latest"
_MAX_TAG_BYTES = 1000  # the most bytes to read from `_LATEST_FILE`


def read_directory(location: Location, steps: Sequence[str]) -> Index:
    """Read the latest of `steps`, which are directories as `find_zero_steps` returns them."""
    files = location.files
    label = location.address
    directory = _select_latest_step(files, steps, label)
    with translate_parse_errors(label, "its content"):
        step = _ZeroStep(
            select_subdirectory_files(files, directory[:-1]), posixpath.join(label, directory) if directory else label
        )
        index, notes = step.read_weights(label)
    limits.validate_declared_size(index.nbytes, step.stored_bytes, label)
    if directory:
        notes.insert(0, f"the weights are read from {escape_control_characters(directory[:-1])}")
    step_directories = tuple(filter(None, steps))
    state_names = [name for name in files if name.startswith(step_directories) or name.endswith("_states.pt")]
    return attach_directory_files(index, files, state_names, notes)


def _select_latest_step(files: DirectoryFiles, steps: Sequence[str], label: str) -> str:
    if "" in steps or (_LATEST_FILE not in files and len(steps) == 1):
        return min(steps)
    tag = (
        files[_LATEST_FILE]().read(0, _MAX_TAG_BYTES).decode("utf-8-sig", "replace").strip()
        if _LATEST_FILE in files
        else None
    )
    if f"{tag}/" not in steps:
        cause = "no file `latest` that names one" if tag is None else f"`latest` names {tag!r}, which does not exist"
        raise SurgeryError(
            f"{label} has DeepSpeed step directories, but {cause}.",
            f"Pass the directory of a step, such as {escape_control_characters(posixpath.join(label, steps[-1]))}",
        )
    return f"{tag}/"


def _find_optimizer_files(files: DirectoryFiles, label: str) -> dict[int, str]:
    """Return each rank's optimizer file in `files`. Raise if their master weights cannot be joined."""
    validate_no_unlabelled_shards(files, label)
    for name in files:
        if _PIPELINE_OR_EXPERT_FILE.fullmatch(name):
            raise _build_parallelism_error(name, label)
    names_by_rank = find_rank_files(files, _OPTIMIZER_FILE)
    for name in filter(_OPTIMIZER_FILE.fullmatch, files):
        if name not in names_by_rank.values():
            raise SurgeryError(
                f"{label} contains the files of two runs, "
                f"with and without bf16_ before {escape_control_characters(name)}.",
                "Remove the older run's files from the directory.",
            )
    if not names_by_rank:
        raise SurgeryError(
            f"{label} is missing the *_optim_states.pt of rank 0. Expected one such file for each rank, "
            "but found none.",
            "Copy the files of all ranks into the directory.",
        )
    return names_by_rank


def _build_parallelism_error(evidence: str, label: str) -> SurgeryError:
    """Return the error for pipeline or expert parallelism, which the file name or key `evidence` indicates."""
    return SurgeryError(
        f"{label} was saved with pipeline or expert parallelism, as {escape_control_characters(evidence)} shows. "
        "Its master weights do not record to which part of the model they belong.",
        "Convert it with DeepSpeed's ds_to_universal.py, or save the whole model's state_dict from the run.",
    )


class _ZeroStep:
    """The files that one call of `save_checkpoint` wrote."""

    def __init__(self, files: DirectoryFiles, label: str) -> None:
        self._files = files
        self._label = label
        self._opened_files: list[Index] = []
        self.stored_bytes = 0
        optimizer_files = _find_optimizer_files(files, label)
        roots = self._read_root_dicts(list(optimizer_files.values()))
        self._optimizer_states = [_get_string_keyed_items(root["optimizer_state_dict"]) for root in roots]
        world_sizes = {size for state in self._optimizer_states for size in _wrap_in_list(state["partition_count"])}
        if len(world_sizes) > 1:
            raise SurgeryError(
                f"The files of {label} disagree on the number of ranks: {', '.join(map(str, sorted(world_sizes)))}.",
                "Remove from the directory any files that belong to another run.",
            )
        self._world_size = len(validate_ranks(optimizer_files, as_size(world_sizes.pop()), label))
        self._is_stage_3 = "fp32_flat_groups" in self._optimizer_states[0]

    def _read_root_dicts(self, names: list[str]) -> list[dict[str, Any]]:
        """Return the top-level dict of each of the files `names`."""
        for name in names:
            if name not in self._files:
                raise SurgeryError(
                    f"{self._label} is missing {name}, which names the weights.", "Copy that file into the directory."
                )
        sources = [self._files[name]() for name in names]
        indexes = open_weights_files(sources)
        self._opened_files += indexes
        self.stored_bytes += sum(source.size for source in sources)
        return [
            _get_string_keyed_items(index.layout.containers[""].node if index.layout else None) for index in indexes
        ]

    @cached_property
    def _model_files(self) -> list[str]:
        if not self._is_stage_3:
            return [_MODEL_FILE]
        return validate_ranks(find_rank_files(self._files, _STAGE_3_MODEL_FILE), self._world_size, self._label)

    def read_weights(self, label: str) -> tuple[Index, list[str]]:
        """Return the state_dict in the model's order, and notes for the report."""
        [model] = self._read_root_dicts(self._model_files[:1])
        for key in ("ds_autoep_layers", "autoep_layers"):
            if model.get(key):
                raise _build_parallelism_error(key, self._label)
        module = flatten_graph(model["module"], label)
        buffer_names = set(model["buffer_names"])
        tensors = self._collect_tensors(model, module, buffer_names)
        unsaved_names = []
        if self._is_stage_3:  # the module has an empty placeholder for each parameter
            unsaved_names = [name for name, shape in module.shapes.items() if shape == (0,) and name not in tensors]
        markers = create_tie_markers(Ties.from_identities(tensors.items()))
        entries: dict[str, TensorEntry | ValueEntry] = {
            name: entry for name, entry in module.entries.items() if name not in unsaved_names
        }
        entries |= {name: TensorEntry(data, markers.get(name)) for name, data in tensors.items()}
        index = Index(
            entries,
            label,
            layout=module.layout,
            has_saved_order=True,
            module_versions=module.module_versions,
            buffer_names=buffer_names,
            checksums=[checksum for file in self._opened_files for checksum in file.checksums],
        )
        notes = [f"DeepSpeed saved no values for {format_name_list(unsaved_names)}"] if unsaved_names else []
        return index, notes

    def _collect_tensors(
        self, model: Mapping[str, Any], module: Index, buffer_names: set[str]
    ) -> dict[str, LazyTensor]:
        """Return the master weights, frozen parameters, buffers and aliases, by name."""
        groups = [_decode_shapes_by_name(group) for group in model["param_shapes"]]
        tensors = dict(self._iter_stage_3_weights(groups) if self._is_stage_3 else self._iter_stage_2_weights(groups))
        tensors |= self._read_frozen_parameters(model)
        for name, entry in module.tensors.items():
            if name in buffer_names:
                # DeepSpeed's converter also casts them, so that they have the dtype of the master weights.
                is_low_precision = entry.data.dtype.kind == "float" and entry.data.dtype.bits < 32
                tensors[name] = cast_lazy_tensor(entry.data, FLOAT32, name) if is_low_precision else entry.data
        tensors |= self._resolve_aliases(module, _get_string_keyed_items(model.get("shared_params")), tensors)
        return tensors

    def _iter_stage_2_weights(self, groups: Sequence[Mapping[str, Shape]]) -> Iterator[tuple[str, LazyTensor]]:
        """Yield the name and the master weights of each parameter in `groups`, for ZeRO stages 1 and 2.

        Each parameter group is one flat vector, of which each rank has a partition.
        """
        states = self._optimizer_states
        paddings_by_group = states[0].get("param_alignment_paddings") or [[0] * len(group) for group in groups]
        partitions_by_group = zip(*(state["single_partition_of_fp32_groups"] for state in states), strict=True)
        for shapes, paddings, partitions in zip(groups, paddings_by_group, partitions_by_group, strict=True):
            vector = _concatenate_tensors(partitions)
            expected_size = sum(map(math.prod, shapes.values())) + sum(map(as_size, paddings))
            # The last parameter's padding may be absent, and the vector may be padded to a multiple of twice the
            # world size.
            last_padding = paddings[-1] if paddings else 0
            if not -last_padding <= vector.size - expected_size < 2 * self._world_size:
                raise self._build_size_error(vector.size, expected_size)
            offset = 0
            for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
                yield name, vector.slice_flat(offset, shape)
                offset += math.prod(shape) + padding

    def _iter_stage_3_weights(self, groups: Sequence[Mapping[str, Shape]]) -> Iterator[tuple[str, LazyTensor]]:
        """Yield the name and the master weights of each parameter in `groups`, for ZeRO stage 3.

        Each rank has an equal partition of each parameter.
        """
        vectors = [_concatenate_tensors(state["fp32_flat_groups"]) for state in self._optimizer_states]
        offset = 0
        for shapes in groups:
            for name, shape in shapes.items():
                data = _PartitionedTensor(vectors, offset, shape)
                yield name, data
                offset += data.partition_size
        for vector in vectors:
            if vector.size != offset:
                raise self._build_size_error(vector.size, offset)

    def _read_frozen_parameters(self, model: Mapping[str, Any]) -> dict[str, LazyTensor]:
        """Return the stage 3 parameters without master weights. In stages 1 and 2, the module has their values."""
        shapes = _decode_shapes_by_name(model.get("frozen_param_shapes"))
        if not self._is_stage_3 or not shapes:
            return {}
        rank_models = [model, *self._read_root_dicts(self._model_files[1:])]
        fragments_by_rank = [
            _get_string_keyed_items(rank_model["frozen_param_fragments"]) for rank_model in rank_models
        ]
        parameters: dict[str, LazyTensor] = {}
        for name, shape in shapes.items():
            partitions = [_concatenate_tensors([fragments[name]]) for fragments in fragments_by_rank]
            data = _PartitionedTensor(partitions, 0, shape)
            if any(partition.size != data.partition_size for partition in partitions):
                raise build_corruption_error(
                    self._label,
                    f"the fragments of {escape_control_characters(name)} do not each have the {data.partition_size:,} "
                    f"elements that its shape {shape} requires",
                )
            parameters[name] = data
        return parameters

    def _resolve_aliases(
        self, module: Index, shared_params: Mapping[str, str], tensors: Mapping[str, LazyTensor]
    ) -> dict[str, LazyTensor]:
        """Return the tensors of tied names. Stage 3 lists ties in `shared_params`; otherwise `module` shows them."""
        aliases = {}
        if self._is_stage_3:
            aliases = {alias: tensors[target] for alias, target in shared_params.items() if target in tensors}
        for group in module.find_ties().groups:
            target = next((name for name in group if name in tensors), None)
            if target:
                aliases |= dict.fromkeys(group, tensors[target])
        return aliases

    def _build_size_error(self, actual_size: int, expected_size: int) -> SurgeryError:
        return SurgeryError(
            f"{self._label} contains {actual_size:,} master values where the shapes of its parameters require "
            f"{expected_size:,}.",
            "Its files may belong to different runs, or the master weights were offloaded to NVMe, "
            "in which case only DeepSpeed can load them.",
        )


class _PartitionedTensor(LazyTensor):
    """A tensor with an equal partition at `offset` in each of `vectors`. The last partitions may be padding."""

    def __init__(self, vectors: Sequence[LazyTensor], offset: int, shape: Shape) -> None:
        super().__init__(vectors[0].dtype, shape)
        for rank, vector in enumerate(vectors):
            if vector.dtype is not self.dtype:
                raise ValueError(f"rank {rank} has the dtype {vector.dtype}, expected {self.dtype} as on rank 0")
        self.inputs: Sequence[LazyTensor] = vectors
        self._offset = offset
        self.partition_size = -(-self.size // len(vectors))  # ceiling division

    def read(self, start: int, stop: int) -> Array:
        return read_through_buffer(self, start, stop)

    def read_into(self, out: Array, start: int) -> None:
        while out.size:
            rank, partition_offset = divmod(start, self.partition_size)
            nbytes = (self.partition_size - partition_offset) * self.dtype.itemsize
            self.inputs[rank].read_into(out[:nbytes], self._offset + partition_offset)
            out = out[nbytes:]
            start = (rank + 1) * self.partition_size


def _concatenate_tensors(nodes: Sequence[TensorNode]) -> LazyTensor:
    dtypes = {node.data.dtype for node in nodes}
    if len(dtypes) != 1:
        raise ValueError(f"master weights with the dtypes {sorted(map(str, dtypes))}, expected exactly one")
    return JoinedTensor((sum(node.data.size for node in nodes),), [(node.data, 0, node.data.size) for node in nodes])


def _get_string_keyed_items(node: Any) -> dict[str, Any]:
    return {key: child for key, child in get_mapping_items(node) if isinstance(key, str)}


def _decode_shapes_by_name(node: Any) -> dict[str, Shape]:
    return {name: as_shape(shape) for name, shape in _get_string_keyed_items(node).items()}


def _wrap_in_list(node: Any) -> list[Any]:
    return node if isinstance(node, list) else [node]
