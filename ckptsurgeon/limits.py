"""Limits on the sizes and counts that a file may declare.

Each limit is far above what real checkpoints require, and is checked before the memory or time is spent.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from ckptsurgeon.errors import SurgeryError

# The safetensors library's own limit. It also applies to an archive's directory and to JSON files.
MAX_HEADER_BYTES = 100_000_000
MAX_JSON_VALUES = 8_000_000
MAX_PICKLE_BYTES = 1 << 30
MAX_PICKLE_OPCODES = 6_000_000
MAX_PICKLE_OBJECTS = 2_000_000
DCP_SHARD_BYTES_PER_SCALE = 4_000_000  # see `compute_dcp_scale`
DCP_MAX_SCALE = 128
MAX_ZIP_RECORDS = 120_000
MAX_PICKLE_TENSORS = MAX_ZIP_RECORDS
MAX_ENTRIES = 1_000_000
MAX_REMOTE_FILES = 20_000  # files in one remote directory
MAX_NAME_CHARACTERS = 200_000_000
MAX_FILE_NAME_LENGTH = 255  # characters, as on file systems
MAX_NESTING_DEPTH = 100
MAX_OBJECT_NESTING_DEPTH = 10_000
MAX_DIMENSIONS = 32
MAX_CONFIG_COUNT = 100_000  # layers, experts or labels that a config declares
MAX_AXIS_UNITS = 10_000_000  # the new value of a config key in `pick` and `resize`
MAX_PROBE_ELEMENTS = 150_000_000  # the weights of the shrunken model on which an edit of a config key is verified
MAX_BUILD_CALLS = 50_000  # calls into torch, to build a config's model
MAX_BUILD_CALLS_PER_TENSOR = 50


def validate_limit(amount: int, limit: int, unit: str, path: str) -> None:
    """Raise if `amount` is above `limit`. `unit` is a plural noun such as "entries", and `path` names the file."""
    if amount > limit:
        raise build_limit_error(limit, unit, path)


def compute_dcp_scale(shard_bytes: int) -> int:
    """Return the multiplier of the pickle limits for the .metadata of a DCP whose shards total `shard_bytes`.

    .metadata has a record for each block of each tensor, and a factor of 1 allows more than 50,000 of them. Each block
    occupies over 80 bytes in a shard, so a real checkpoint is within the limit up to `DCP_MAX_SCALE`, while a small
    directory still cannot claim much memory.
    """
    return min(1 + shard_bytes // DCP_SHARD_BYTES_PER_SCALE, DCP_MAX_SCALE)


class LimitExceededError(SurgeryError):
    """A file declares a size or count above one of this module's limits."""

    limit = ""  # with its unit, such as "1,000,000 entries"


def build_limit_error(limit: int, unit: str, path: str) -> SurgeryError:
    error = LimitExceededError(
        f"{path} exceeds the limit of {limit:,} {unit}.",
        "The file is corrupt or crafted to exhaust memory. If you trust it, "
        "load it with the program that wrote it and save a subset of its contents.",
    )
    error.limit = f"{limit:,} {unit}"
    return error


def validate_declared_size(declared_bytes: int, file_size: int, path: str) -> None:
    """Reject a file of `file_size` bytes whose tensors declare far more bytes than that.

    Zero strides, shared references and compression let a small file declare any number of bytes.
    """
    validate_limit(
        declared_bytes, (1 << 30) + 100 * file_size, "bytes of tensors (1 GiB plus 100 times its size)", path
    )


@contextmanager
def translate_output_limit_errors(hint: str) -> Iterator[None]:
    """Reword a `LimitExceededError` raised in the block as an error about the output, with `hint` as its advice.

    Writers apply the readers' limits to a planned output, so that every written file can be opened again.
    """
    try:
        yield
    except LimitExceededError as error:
        raise SurgeryError(
            f"The output would exceed the limit of {error.limit}, and could not be opened again.", hint
        ) from None


def validate_dimension_count(shapes: Iterable[Sequence[int]]) -> None:
    """Raise if one of the output `shapes` has more than `MAX_DIMENSIONS` dimensions, which the readers reject."""
    with translate_output_limit_errors("Reshape or drop the tensor that has too many dimensions."):
        validate_limit(max(map(len, shapes), default=0), MAX_DIMENSIONS, "dimensions", "")
