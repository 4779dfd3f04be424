"""The insert command, which adds a new tensor."""

from ckptsurgeon.contents.changes import Inserted
from ckptsurgeon.contents.entries import TensorEntry, ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.new_entries import build_collision_error, merge_entries
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_step
from ckptsurgeon.names.segments import is_plain_name, iter_prefixes
from ckptsurgeon.tensors.lazy import LazyTensor


def insert_tensor(index: Index, name: str, data: LazyTensor) -> Index:
    if not is_plain_name(name):
        raise SurgeryError(f"{name!r} is not a valid tensor name.", "Pass one full name, such as head.bias.")
    if name in index.entries or any(existing.startswith(f"{name}.") for existing in index.entries):
        raise build_collision_error(name)
    for prefix in iter_prefixes(name):
        ancestor = prefix[:-1]
        if ancestor and isinstance(index.entries.get(ancestor), ValueEntry):
            raise SurgeryError(
                f"{escape_control_characters(ancestor)} is a value, not a container, "
                f"so it cannot contain {escape_control_characters(name)}.",
                f"Choose another name, or add {format_step('drop', ancestor)} first.",
            )
    new_entries = {name: TensorEntry(data)}
    return index.with_changes(Inserted(new_entries), entries=merge_entries(index.entries, new_entries, {}))
