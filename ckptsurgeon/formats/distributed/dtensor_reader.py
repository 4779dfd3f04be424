"""Reading directories with one torch file of DTensors for each rank, as verl, accelerate and FSDP2 scripts save."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ckptsurgeon import limits
from ckptsurgeon.contents.directory import FileOpener
from ckptsurgeon.contents.entries import DISTRIBUTED_KIND, TensorEntry, ValueEntry, create_tie_markers
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.roles import Role
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step, translate_parse_errors
from ckptsurgeon.formats.distributed.directory_files import attach_directory_files
from ckptsurgeon.formats.distributed.dtensors import DTensorShard, decode_dtensor, split_local_tensor
from ckptsurgeon.formats.distributed.file_names import group_model_rank_files, group_rank_files
from ckptsurgeon.formats.huggingface.file_names import CONFIG_FILE, build_unlabelled_shards_error
from ckptsurgeon.formats.huggingface.weights_files import combine_indexes, open_weights_file, open_weights_files
from ckptsurgeon.formats.pickles.flattening import get_elements_key
from ckptsurgeon.formats.rank_files import build_missing_rank_error, validate_ranks
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.storage.location import Location, select_subdirectory_files
from ckptsurgeon.tensors.blocks import BlockTensor, is_exact_cover
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.lazy import LazyTensor, Shape

_VERL_MODEL_DIRECTORY = "huggingface"


def has_dtensors(opener: FileOpener) -> bool:
    try:
        return any(map(_is_dtensor_entry, open_weights_file(opener).entries.values()))
    except SurgeryError:
        return False


def read_directory(location: Location) -> Index:
    files = location.files
    model_groups = group_model_rank_files(files)
    models = {stem: _RankFileReader(location, stem, names).read_index() for stem, names in model_groups.items()}
    index = combine_indexes(models, location.address)
    notes = ["for values and buffers that each rank saved separately, only rank 0's copy is written"]
    other_files = dict(files)
    state_names = []
    for stem, names_by_rank in group_rank_files(files).items():
        for name in names_by_rank.values():
            del other_files[name]
            if stem not in model_groups:
                state_names.append(name)
    if f"{_VERL_MODEL_DIRECTORY}/{CONFIG_FILE}" not in files:
        return attach_directory_files(index, other_files, state_names, notes)
    index = attach_directory_files(index, select_subdirectory_files(files, _VERL_MODEL_DIRECTORY), state_names, notes)
    external_files = {
        name: opener for name, opener in other_files.items() if not name.startswith(f"{_VERL_MODEL_DIRECTORY}/")
    }
    return replace(index, directory=index.directory and replace(index.directory, external_files=external_files))


class _RankFileReader:
    """Joins the files of all ranks of one model, whose names have `stem` in common."""

    def __init__(self, location: Location, stem: str, names_by_rank: Mapping[int, str]) -> None:
        self._label = location.address
        declared_size = re.search(r"world_size_([0-9]{1,9})", stem)
        world_size = int(declared_size[1]) if declared_size else max(names_by_rank) + 1
        self._file_names = validate_ranks(names_by_rank, world_size, self._label)
        self._sources = [location.files[name]() for name in self._file_names]

    def read_index(self) -> Index:
        ranks = open_weights_files(self._sources)
        entries_by_name = self._group_entries_by_name(ranks)
        entries: dict[str, TensorEntry | ValueEntry] = {}
        identities: dict[str, Hashable] = {}
        with translate_parse_errors(self._label, "one of its DTensors"):
            for name, rank_entries in entries_by_name.items():
                first_entry = rank_entries[0]
                if _is_dtensor_entry(first_entry):
                    shards = [decode_dtensor(entry.node) for entry in rank_entries]  # type: ignore[union-attr]
                    entries[name] = TensorEntry(self._join_shards(name, shards))
                    identities[name] = get_elements_key(shards[0].local_tensor)
                elif isinstance(first_entry, TensorEntry):
                    # Buffers may differ between ranks, so only the first rank's is used.
                    replicas = rank_entries[:1] if ranks[0].roles[name] is Role.BUFFER else rank_entries
                    tensors = [entry.data for entry in replicas]  # type: ignore[union-attr]
                    entries[name] = TensorEntry(self._merge_replicas(name, tensors))
                    identities[name] = first_entry.identity
                elif first_entry.tensor_kind and len(rank_entries) > 1:
                    raise build_unlabelled_shards_error(self._file_names, self._label)
                else:
                    entries[name] = first_entry
        checksums = [checksum for rank in ranks for checksum in rank.checksums]
        index = replace(ranks[0], entries=entries, checksums=checksums)
        for name, tie in create_tie_markers(Ties.from_identities(identities.items())).items():
            index.tensors[name].tie = tie
        limits.validate_declared_size(index.nbytes, sum(source.size for source in self._sources), self._label)
        return index

    def _group_entries_by_name(self, ranks: Sequence[Index]) -> dict[str, list[TensorEntry | ValueEntry]]:
        """Return the entries of all `ranks` by name. A pipeline stage has only some of the names."""
        entries_by_name: dict[str, list[TensorEntry | ValueEntry]] = defaultdict(list)
        for rank in ranks:
            for name, entry in rank.entries.items():
                entries_by_name[name].append(entry)
        limits.validate_limit(len(entries_by_name), limits.MAX_ENTRIES, "entries", self._label)
        if len(ranks) > 1 and not any(_is_dtensor_entry(entries[0]) for entries in entries_by_name.values()):
            raise build_unlabelled_shards_error(self._file_names, self._label)
        return entries_by_name

    def _join_shards(self, name: str, shards: Sequence[DTensorShard]) -> LazyTensor:
        self._validate_shards(name, shards)
        spec = shards[0].spec
        tensors_by_coordinate: dict[Shape, list[LazyTensor]] = defaultdict(list)
        for shard in shards:
            if shard.coordinate is not None:
                tensors_by_coordinate[shard.coordinate].append(shard.local_tensor.data)
        mesh_shape = tuple(max(indices) + 1 for indices in zip(*tensors_by_coordinate, strict=True))
        sharded_mesh_dims = {placement.mesh_dim for placement in spec.placements}
        blocks: list[tuple[Shape, LazyTensor]] = []
        for coordinate, replicas in tensors_by_coordinate.items():
            if any(index for mesh_dim, index in enumerate(coordinate) if mesh_dim not in sharded_mesh_dims):
                continue  # only index 0 of a replicated mesh dimension is read
            rank_blocks = split_local_tensor(spec, mesh_shape, coordinate, self._merge_replicas(name, replicas))
            if rank_blocks is None:
                raise self._build_mismatch_error(name, f"the shard at mesh coordinate {coordinate} has the wrong shape")
            blocks += rank_blocks
        if not is_exact_cover(spec.shape, blocks):
            raise self._build_mismatch_error(name, f"they do not cover its shape {spec.shape} exactly once")
        return blocks[0][1] if len(blocks) == 1 else BlockTensor(shards[0].local_tensor.data.dtype, spec.shape, blocks)

    def _validate_shards(self, name: str, shards: Sequence[DTensorShard]) -> None:
        spec = shards[0].spec
        dtype = shards[0].local_tensor.data.dtype
        file_count = len(self._file_names)
        world_size = max(shard.min_world_size for shard in shards)
        if world_size > file_count:
            raise build_missing_rank_error(self._label, file_count, world_size - file_count - 1, self._file_names[0])
        if spec.is_partial:
            raise SurgeryError(
                f"Each rank of {self._label} stores one term of a sum for {escape_control_characters(name)}, "
                "as for a gradient.",
                "Redistribute it to Shard or Replicate before it is saved.",
            )
        if any(shard.spec != spec for shard in shards):
            raise self._build_mismatch_error(name, "their sharding specs differ")
        if any(shard.local_tensor.data.dtype is not dtype for shard in shards):
            raise self._build_mismatch_error(name, f"some have a dtype other than {dtype}")

    def _merge_replicas(self, name: str, replicas: Sequence[LazyTensor]) -> LazyTensor:
        """Return one tensor for `replicas`. No metadata guarantees that they are equal, so reading compares them."""
        if len({(data.dtype, data.shape) for data in replicas}) > 1:
            raise _build_replica_error(name, self._label)
        return replicas[0] if len(replicas) == 1 else _ReplicatedTensor(replicas, name, self._label)

    def _build_mismatch_error(self, name: str, cause: str) -> SurgeryError:
        return SurgeryError(
            f"The ranks' shards of {escape_control_characters(name)} in {self._label} do not form one tensor: {cause}.",
            "Remove from the directory any files that belong to another run.",
        )


def _is_dtensor_entry(entry: TensorEntry | ValueEntry) -> bool:
    return isinstance(entry, ValueEntry) and entry.tensor_kind == DISTRIBUTED_KIND


class _ReplicatedTensor(LazyTensor):
    """The first of `replicas`, which is compared with the others as it is read."""

    may_fail = True

    def __init__(self, replicas: Sequence[LazyTensor], name: str, label: str) -> None:
        super().__init__(replicas[0].dtype, replicas[0].shape)
        self.inputs: Sequence[LazyTensor] = replicas
        self.read_unit = replicas[0].read_unit
        self._name = name
        self._label = label

    def read(self, start: int, stop: int) -> Array:
        values = self.inputs[0].read(start, stop)
        for replica in self.inputs[1:]:
            if not np.array_equal(values.view(np.uint8), replica.read(start, stop).view(np.uint8)):
                raise _build_replica_error(self._name, self._label)
        return values


def _build_replica_error(name: str, label: str) -> SurgeryError:
    return SurgeryError(
        f"The ranks of {label} store different values for {escape_control_characters(name)}, "
        "and do not record how to combine them.",
        f"Omit it, as with {format_step('drop', name)}, or save it as a DTensor on the mesh of all ranks.",
    )
