"""Reading the pickles and storages in the zip archives that `torch.save` has written since 1.6."""

from collections.abc import Collection
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.contents.pickle_nodes import Storage
from ckptsurgeon.errors import SurgeryError, build_corruption_error
from ckptsurgeon.formats.torch.tensor_reader import ByteSwappedSource, TorchReader
from ckptsurgeon.formats.unsupported import SUPPORTED_FORMATS_ADVICE
from ckptsurgeon.formats.zip.reader import read_zip_directory
from ckptsurgeon.tensors.byte_sources import ByteSource, MemoryBytes
from ckptsurgeon.tensors.checksums import ChecksummedSource, verify_crcs
from ckptsurgeon.tensors.dtypes import DType

_SMALL_PICKLE_BYTES = 1 << 12


class TorchArchive:
    """The records of a torch zip file, by their names relative to its top-level directory."""

    def __init__(self, source: ByteSource) -> None:
        self.path = source.path
        records = read_zip_directory(source)
        pickle_names = [name for name in records if name.rpartition("/")[2] == "data.pkl" and name.count("/") <= 1]
        if len(pickle_names) != 1:
            raise SurgeryError(f"{self.path} is {_describe_non_checkpoint_zip(records)}.", SUPPORTED_FORMATS_ADVICE)
        root = pickle_names[0].removesuffix("data.pkl")
        self.records = {name[len(root) :]: record for name, record in records.items() if name.startswith(root)}
        self.checksummed_records = {
            name: ChecksummedSource(record, record.crc, f"its record {name}")
            for name, record in self.records.items()
            if record.crc  # torch writes 0 if it computes no CRC
        }
        self.is_big_endian = "byteorder" in self.records and self.records["byteorder"].read(0, 3) == b"big"

    def load_pickle(self, stem: str) -> tuple[Any, int]:
        """Read the record `stem`.pkl, and verify its CRC. Returns its root node and its protocol."""
        record = self.records[f"{stem}.pkl"]
        is_compressed = record.read_unit != 1
        max_size = limits.MAX_HEADER_BYTES if is_compressed else limits.MAX_PICKLE_BYTES
        limits.validate_limit(record.size, max_size, "bytes of pickle", self.path)
        checksummed = self.checksummed_records.get(f"{stem}.pkl")
        source: ByteSource = record
        if checksummed and record.size < _SMALL_PICKLE_BYTES:
            # One read both fetches and verifies a small pickle. A DCP checkpoint has one for each chunk.
            source = MemoryBytes(checksummed.read(0, record.size), self.path)
        reader = _ArchivePickleReader(source, self, stem)
        root = reader.load()
        if checksummed and not checksummed.is_verified:
            verify_crcs([checksummed])
        return root, reader.protocol


class _ArchivePickleReader(TorchReader):
    """Reads a pickle whose storages are the records in `storage_directory` of `archive`."""

    def __init__(self, source: ByteSource, archive: TorchArchive, storage_directory: str) -> None:
        super().__init__(source)
        self._archive = archive
        self._storage_directory = storage_directory

    def open_storage(self, key: str, dtype: DType | None, nbytes: int, location: str) -> Storage:
        name = f"{self._storage_directory}/{key}"
        record = self._archive.records.get(name)
        if record is None or record.size < nbytes:
            cause = "is missing" if record is None else f"has {record.size:,} bytes, expected {nbytes:,}"
            short_name = f"{self._storage_directory}/{key[:40]}"
            raise build_corruption_error(self.source.path, f"the record {short_name!r} of one of its tensors {cause}")
        source = self._archive.checksummed_records.get(name, record)
        if not self._archive.is_big_endian:
            return Storage(dtype, nbytes, location, source, record.crc if record.size == nbytes else 0)
        if dtype is None:
            raise SurgeryError(
                f"{self.source.path} is big-endian and has untyped storages, whose byte order torch does not record."
            )
        return Storage(dtype, nbytes, location, ByteSwappedSource(source, dtype))


def _describe_non_checkpoint_zip(record_names: Collection[str]) -> str:
    """Return the file type of a zip archive with `record_names` that is not a checkpoint, for an error message."""
    if any(name.endswith("/archive_format") for name in record_names):
        return "a program from torch.export"
    if any(name.endswith("/model.json") for name in record_names):
        return "a TorchScript archive from early 2019, which torch itself no longer loads"
    if any(name.endswith(".npy") for name in record_names):
        return "a NumPy .npz archive"
    return "a zip archive without exactly one top-level data.pkl"
