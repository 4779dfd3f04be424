"""The totals of a checkpoint's optimizer state, for each optimizer and state key."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.saved_optimizers import find_optimizers
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.names.segments import is_number
from ckptsurgeon.tensors.lazy import LazyTensor

_STATE_KEY_FIELD = "slot"  # a key of the JSON output, and a column heading
STATE_TABLE_HEADINGS = ("optimizer state", _STATE_KEY_FIELD, "tensors", "elements", "bytes")


class OptimizerStateTotals(NamedTuple):
    optimizer: str  # its name in the checkpoint, or its file name in the directory
    state_key: str  # such as "exp_avg"
    tensor_count: int
    element_count: int
    nbytes: int

    def to_dict(self) -> dict[str, str | int]:
        return {
            "optimizer": self.optimizer,
            _STATE_KEY_FIELD: self.state_key,
            "tensors": self.tensor_count,
            "elements": self.element_count,
            "nbytes": self.nbytes,
        }


def summarize_optimizer_state(index: Index, names: Iterable[str], include_files: bool) -> list[OptimizerStateTotals]:
    """Total the state tensors `names` and, with `include_files`, those in the directory's optimizer files."""
    groups = _group_state_tensors(index, names, file_name="")
    optimizer_files = index.directory.optimizer_files if index.directory and include_files else {}
    for file_name, open_file in optimizer_files.items():
        try:
            file_index = open_file()
        except SurgeryError:  # the weights must still be shown; `check` reports the error
            groups[file_name, "(unreadable)"] = []
        else:
            groups |= _group_state_tensors(file_index, file_index.tensors, file_name)
    return [
        OptimizerStateTotals(
            optimizer=optimizer,
            state_key=state_key,
            tensor_count=len(tensors),
            element_count=sum(data.size for data in tensors),
            nbytes=sum(data.nbytes for data in tensors),
        )
        for (optimizer, state_key), tensors in groups.items()
    ]


def _group_state_tensors(index: Index, names: Iterable[str], file_name: str) -> dict[tuple[str, str], list[LazyTensor]]:
    """Group the tensors `names` by optimizer and state key. A non-empty `file_name` is used as the optimizer's name."""
    known_groups: dict[str, tuple[str, str]] = {}
    for saved_optimizer in find_optimizers(index.entries):
        optimizer = saved_optimizer.prefix[:-1]
        for parameter_key, state_keys in saved_optimizer.state.items():
            for state_key in state_keys:
                known_groups[saved_optimizer.get_state_prefix(parameter_key) + state_key] = (optimizer, state_key)

    groups = defaultdict(list)
    for name in names:
        segments = [segment for segment in name.split(".") if not is_number(segment)] or [name]
        optimizer, state_key = known_groups.get(name) or (segments[0], segments[-1])
        unnumbered_key = re.sub(r"(\.[0-9]+)+$", "", state_key)
        groups[file_name or optimizer or "state", unnumbered_key].append(index.tensors[name].data)
    return dict(groups)
