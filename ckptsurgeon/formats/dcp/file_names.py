"""The file names of one DCP checkpoint."""

import re

DCP_METADATA = ".metadata"
# With `use_collectives=False`, each rank writes its own metadata file instead of `DCP_METADATA`.
RANK_METADATA = re.compile(r"__(?P<rank>[0-9]{1,9})\.metadata")
LIGHTNING_VALUES_FILE = "meta.pt"
DCP_FILE = re.compile(r"(__[0-9]+)?\.metadata|[^/]*\.distcp")


def is_dcp_file(name: str, directory: str) -> bool:
    """Whether `name` is a metadata or shard file directly in `directory`, which is "" or "subdirectory/"."""
    return name.startswith(directory) and DCP_FILE.fullmatch(name, len(directory)) is not None
