"""The nest command, which moves all entries of a checkpoint into a container. It is the inverse of extract."""

from dataclasses import replace

from ckptsurgeon.contents.changes import Renamed
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.layout import Container, Layout
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.names.segments import is_plain_name


def nest_entries(index: Index, prefix: str) -> Index:
    """Move all entries into a dict under the key `prefix`. A dotted `prefix` creates one dict per segment."""
    if not isinstance(prefix, str) or not is_plain_name(prefix.removesuffix(".")):
        raise SurgeryError(
            f"The prefix {prefix!r} is not a valid name.", "Pass a name without pattern syntax, such as state_dict."
        )
    for key in reversed(prefix.removesuffix(".").split(".")):
        index = _nest_under_key(index, key)
    return index


def _nest_under_key(index: Index, key: str) -> Index:
    layout = index.layout or Layout()
    prefix = f"{key}."
    if layout.is_bare and index.entries.keys() in ({"tensor"}, {"value"}):
        moves = dict.fromkeys(index.entries, key)
        layout = Layout(pickle_protocol=layout.pickle_protocol)
    else:
        moves = {name: prefix + name for name in index.entries}
        layout = _nest_layout(layout, key)
    return index.with_changes(
        Renamed(moves),
        entries={new: index.entries[old] for old, new in moves.items()},
        layout=layout,
        module_versions={prefix + module: version for module, version in index.module_versions.items()},
    )


def _nest_layout(layout: Layout, key: str) -> Layout:
    prefix = f"{key}."
    new_dict = Container(node=None, items=[], parent=None, key=None)
    old_root = layout.containers.get("", new_dict)
    if old_root.is_embedded:
        old_root = new_dict
    containers = {"": new_dict, prefix: replace(old_root, parent="", key=key)}
    for old_prefix, container in layout.containers.items():
        if old_prefix:
            containers[prefix + old_prefix] = replace(container, parent=prefix + (container.parent or ""))
    locations = {prefix + name: (prefix + parent, item_key) for name, (parent, item_key) in layout.locations.items()}
    return Layout(containers, locations, pickle_protocol=layout.pickle_protocol)
