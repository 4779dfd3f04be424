"""The files of a checkpoint directory, and the models (components) that it contains."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from ckptsurgeon.tensors.byte_sources import ByteSource, MemoryBytes

if TYPE_CHECKING:  # `Index` is a recursive type: each optimizer file of a directory is another index
    from ckptsurgeon.contents.index import Index

FileOpener = Callable[[], ByteSource]


@dataclass(frozen=True)
class Component:
    """One model of a directory. Most directories have one; a diffusers pipeline has one per subdirectory."""

    file_stem: str = "model"  # the stem of its file names: "model", "adapter_model", ...
    main_file: str = ""  # the single weights file, or the index file that lists the shards
    weight_files: Sequence[str] = ()
    config_file: str = "config.json"  # the file need not exist
    directory: str = ""  # with a trailing slash; the file names above are relative to it
    prefix: str = ""  # the tensor names' prefix, with a trailing dot; also the key of its section in `Index.config`
    original_prefix: str = ""  # the prefix before any edit
    is_torch: bool = False
    file_format: str = ""  # the `Index.format` of its weight files, which an in-place edit preserves
    largest_shard_bytes: int | None = None
    index_metadata: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)  # safetensors metadata, if `prefix` is not empty

    @property
    def weight_paths(self) -> list[str]:
        """The paths of its weight files, relative to the checkpoint directory."""
        return [self.directory + name for name in self.weight_files]


@dataclass(frozen=True)
class DirectoryInfo:
    """The components and files of a checkpoint directory. File names are paths relative to that directory."""

    components: Sequence[Component]
    files: Mapping[str, FileOpener]  # all files, with their original content unless they are in `edited_files`
    # The files whose content is pinned to the weights as opened or restored, even if the disk has changed since
    pinned_files: Mapping[str, ByteSource] = field(default_factory=dict)
    optimizer_files: Mapping[str, Callable[[], Index]] = field(default_factory=dict)  # by file name
    edited_optimizers: Mapping[str, Index] = field(default_factory=dict)  # the optimizer files to rewrite
    # The subdirectories that are mount points, or links to targets too large to copy
    external_directories: Sequence[str] = ()
    is_pretrained: bool = True  # whether the weights use the layout of `save_pretrained`, not the in-memory one
    edited_files: frozenset[str] = frozenset()  # the files that edits have added, replaced or removed
    external_files: Mapping[str, FileOpener] = field(default_factory=dict)  # the input's files that no writer copies
    sharded_state_files: Sequence[str] = ()  # the files of a sharded run's training state, which no reader can merge
    is_narrowed: bool = False  # whether `keep` or `extract` has restricted the output to a selection of tensors

    def with_file(self, name: str, content: bytes | ByteSource) -> Self:
        """Return a copy in which the file `name` is added or replaced."""
        source = MemoryBytes(content, name) if isinstance(content, bytes) else content
        return replace(self, files={**self.files, name: lambda: source}, edited_files=self.edited_files | {name})

    def without_files(self, names: Collection[str]) -> Self:
        """Return a copy without the files `names`. A save also deletes them from its output directory."""
        files = {name: opener for name, opener in self.files.items() if name not in names}
        return replace(self, files=files, edited_files=self.edited_files.union(names))

    @property
    def removed_files(self) -> list[str]:
        return sorted(self.edited_files - self.files.keys())

    @property
    def rewritable_files(self) -> list[str]:
        """The files that an in-place edit may replace or delete."""
        return [*self.files, *(component.directory + component.config_file for component in self.components)]


@dataclass(frozen=True)
class DcpDirectoryInfo(DirectoryInfo):
    """A `torch.distributed.checkpoint` directory, or a parent of several, whose names then prefix their entries."""

    directories: Sequence[str] = ("",)  # the directories that contain a checkpoint, each with a trailing slash
    lightning_keys: Sequence[str] | None = None  # the top-level keys stored in Lightning's meta.pt, if it exists
    # directory -> entry name or ancestor -> whether it was stored as several items instead of one
    is_flattened: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)
