"""The interface of a format: how to recognise, read and write it. `table` lists all formats."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from ckptsurgeon.contents.index import Index
from ckptsurgeon.formats.unsupported import build_not_a_checkpoint_error
from ckptsurgeon.storage.location import Location, LocationReader
from ckptsurgeon.storage.planned_save import PlannedSave
from ckptsurgeon.storage.writer import Output

OutputFormat = Literal["dcp"]
"""The formats that are selected by the `format` argument, not by the output's suffix."""


class SaveRequest(NamedTuple):
    """The output path and the options of a save."""

    path: str
    shard_size: int | None = None
    keep_config: bool = False
    optimizer: str = "follow"
    weights_only: bool = False
    format: OutputFormat | None = None  # by default, `path` selects the format
    in_place: bool = False  # the index was opened from `path`


Writer = Callable[[Index, SaveRequest], PlannedSave]
"""Plans the output files, and raises for content that the format cannot store. `storage` writes them."""


class Format(NamedTuple):
    """One row of the table of formats."""

    name: str  # the value of `Index.format`, which `inspect` shows
    recognizes: Callable[[Location], bool]
    read: LocationReader
    write: Writer | None = None
    suffixes: Sequence[str] = ()  # the suffixes of output paths that select this format; "/" means any directory
    is_directory: bool = False
    option: OutputFormat | None = None  # the `format` that selects it
    # Removes what the format cannot store, before the edits are propagated to the config and the optimizers.
    prepare: Callable[[Index], Index] = lambda index: index
    read_only_as: str = ""  # for a format without `write`: completes the error message "PATH is ..."
    records_ties: bool = True  # if not, a tie may be stored as two bit-identical tensors

    def derive_variant(self, name: str, **changes: Any) -> Format:
        """Return a copy of this format under another `name`, which is never chosen by content or by suffix.

        It is for a case that this format's reader detects itself, and reports by setting `Index.format` to `name`.
        """
        return self._replace(name=name, recognizes=lambda _: False, suffixes=(), **changes)


def build_single_file_writer(plan_file: Callable[[Index], Output]) -> Writer:
    """Return the `Writer` of a single-file format whose file `plan_file` plans."""
    return lambda index, request: PlannedSave(request.path, {"": plan_file(index)})


def detect_format(location: Location, formats: Iterable[Format]) -> Format:
    """Return the first of `formats` that recognises `location`."""
    for candidate in formats:
        if candidate.recognizes(location):
            return candidate
    raise build_not_a_checkpoint_error(location.file.path, location.first_bytes)
