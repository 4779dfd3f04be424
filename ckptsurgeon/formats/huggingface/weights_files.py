"""Opening the files of a directory that contain tensors."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from ckptsurgeon.contents.directory import DirectoryInfo
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import SurgeryError, build_corruption_error
from ckptsurgeon.formats import safetensors
from ckptsurgeon.formats.format import detect_format
from ckptsurgeon.formats.huggingface.file_names import is_optimizer_file
from ckptsurgeon.formats.pickles.flattening import flatten_graph
from ckptsurgeon.formats.pickles.nesting import build_pickle_graph
from ckptsurgeon.formats.torch import legacy_file, zip_file
from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.storage.location import Location
from ckptsurgeon.tensors.byte_sources import ByteSource
from ckptsurgeon.tensors.remote_reads import list_remote_spans
from ckptsurgeon.tensors.threads import map_in_threads

SHARD_FORMATS = (safetensors.FORMAT, zip_file.FORMAT, legacy_file.FORMAT)
WEIGHTS_SUFFIXES = tuple(suffix for shard_format in SHARD_FORMATS for suffix in shard_format.suffixes)


def read_shards(sources: list[ByteSource], label: str) -> Index:
    """Read one index from all shards in `sources`. Raise for a name that occurs in several of them."""
    formats = parse_files(lambda source: detect_format(Location(source.path, source), SHARD_FORMATS), sources)
    if all(shard_format is safetensors.FORMAT for shard_format in formats):
        headers = parse_files(safetensors.read_header, sources)
        _validate_unique_names((header.tensors for header in headers), label)
        return safetensors.build_index(headers, label)
    formats_by_source = dict(zip(sources, formats, strict=True))
    shards = parse_files(lambda source: formats_by_source[source].read(Location(source.path, source)), sources)
    if len(shards) == 1:
        return shards[0]
    _validate_unique_names((shard.entries for shard in shards), label)
    return Index(
        {name: entry for shard in shards for name, entry in shard.entries.items()},
        label,
        zip_file.FORMAT.name,
        module_versions={name: version for shard in shards for name, version in shard.module_versions.items()},
        checksums=[checksum for shard in shards for checksum in shard.checksums],
        file_checks=[file_check for shard in shards for file_check in shard.file_checks],
    )


def _validate_unique_names(names_by_shard: Iterable[Iterable[str]], label: str) -> None:
    name_counts = Counter(chain.from_iterable(names_by_shard))
    duplicates = [name for name, count in name_counts.items() if count > 1]
    if duplicates:
        raise build_corruption_error(label, f"several of its shards contain {format_name_list(duplicates)}")


@pause_gc()  # pause once for all threads, since separate pauses would overlap
def parse_files[Parsed](parse: Callable[[ByteSource], Parsed], sources: Sequence[ByteSource]) -> list[Parsed]:
    """Call `parse` on each of `sources`. Remote files are parsed in parallel, since each takes a few round trips."""
    return map_in_threads(parse, sources, remote=True) if list_remote_spans(sources) else list(map(parse, sources))


def open_weights_files(sources: Sequence[ByteSource]) -> list[Index]:
    return parse_files(lambda source: read_shards([source], source.path), sources)


def open_weights_file(opener: Callable[[], ByteSource]) -> Index:
    source = opener()
    return read_shards([source], source.path)


def combine_indexes(indexes: Mapping[str, Index], label: str) -> Index:
    """Combine `indexes` into one, with each key as a name prefix. A single index gets no prefix."""
    if len(indexes) == 1:
        return replace(*indexes.values(), label=label)
    return replace(
        flatten_graph({key: build_pickle_graph(index).root for key, index in indexes.items()}, label),
        has_saved_order=all(index.has_saved_order for index in indexes.values()),
        checksums=[checksum for index in indexes.values() for checksum in index.checksums],
    )


def open_optimizer_files(directory: DirectoryInfo) -> DirectoryInfo:
    """Return `directory` with its optimizer files opened."""
    for name in filter(is_optimizer_file, directory.files):
        try:
            directory = attach_training_files(directory, {name: directory.files[name]()})
        except SurgeryError:  # an unreadable optimizer file must not prevent reading the weights
            opener = partial(open_weights_file, directory.files[name])
            directory = replace(directory, optimizer_files={**directory.optimizer_files, name: opener})
    return directory


def attach_training_files(directory: DirectoryInfo, sources: Mapping[str, ByteSource]) -> DirectoryInfo:
    """Return `directory` with the open training files `sources` added or replaced. Optimizers are parsed lazily."""
    openers = {name: partial(sources.__getitem__, name) for name in sources}
    optimizers = {
        name: partial(open_weights_file, opener) for name, opener in openers.items() if is_optimizer_file(name)
    }
    return replace(
        directory,
        files={**directory.files, **openers},
        pinned_files={**directory.pinned_files, **sources},
        optimizer_files={**directory.optimizer_files, **optimizers},
    )
