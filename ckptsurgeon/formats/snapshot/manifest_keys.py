"""The JSON keys of a manifest. Their values are part of the store format, and must not change."""

from typing import Final

# The top level
FORMAT_VERSION: Final = "ckptsurgeon_store"
NAME: Final = "name"
SEQUENCE: Final = "sequence"
TIME: Final = "time"
TOTAL_BYTES: Final = "bytes"
USER_METADATA: Final = "metadata"  # since store format 3
RANK_RECORDS: Final = "ranks"
MANIFEST_CRC: Final = "crc"

# A rank record: the three sections, each of which maps tensor names to tensor records
WEIGHTS: Final = "weights"
NON_PERSISTENT_BUFFERS: Final = "hidden"
OPTIMIZER_STATE: Final = "moments"
SECTIONS: Final = (WEIGHTS, NON_PERSISTENT_BUFFERS, OPTIMIZER_STATE)

# A rank record: the names of its auxiliary files, or null. The keys also occur in the file names.
STRUCTURE_FILE: Final = "skeleton"  # a nested checkpoint's containers and non-tensor values
TRAINING_STATE_FILE: Final = "state"  # the training state, without the optimizers' tensors
AUXILIARY_FILES: Final = (STRUCTURE_FILE, TRAINING_STATE_FILE)

# A rank record: the other fields
IS_COMPLETE: Final = "whole"
IS_SCOPED: Final = "scoped"
SOURCE_FILE_NAME: Final = "file_name"
FILE_METADATA: Final = "metadata"  # the strings in the header of a safetensors file
CONFIG: Final = "config"
TIE_GROUPS: Final = "ties"
IMPLIED_NAMES: Final = "implied"  # tied names that the source file did not store
MODULE_VERSIONS: Final = "versions"
PACK_SIZES: Final = "sizes"  # by file name
AUXILIARY_CRCS: Final = "crcs"  # by the keys in `AUXILIARY_FILES`

# A tensor record
PACK_FILE: Final = "file"
PACK_KEY: Final = "key"
PACK_OFFSET: Final = "offset"
TENSOR_CRC: Final = "crc"
DTYPE: Final = "dtype"
SHAPE: Final = "shape"
SHARD_OFFSETS: Final = "corner"  # only for a shard
GLOBAL_SHAPE: Final = "of"  # only for a shard

# A tensor record of a compressed tensor, since store format 3. `TENSOR_CRC` is then the CRC of the compressed record.
RECORD_BYTES: Final = "compressed_bytes"
DECODED_CRC: Final = "decoded_crc"
BASE: Final = "base"  # only for a delta: the `PACK_FILE`, `PACK_KEY`, `PACK_OFFSET`, `TENSOR_CRC` and `RECORD_BYTES`
