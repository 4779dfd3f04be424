"""The extract command, which makes one container, module or entry the root of the checkpoint."""

from collections.abc import Collection, Hashable
from dataclasses import replace

from ckptsurgeon.contents.changes import Renamed
from ckptsurgeon.contents.components import get_component_index, list_components
from ckptsurgeon.contents.directory import DirectoryInfo
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.layout import Layout
from ckptsurgeon.edits.names.keep_drop import retain_entries
from ckptsurgeon.edits.selection import build_partial_weight_error, find_matched_paths
from ckptsurgeon.errors import SurgeryError, format_step
from ckptsurgeon.names.folding import format_name_list


def extract_prefix(index: Index, selector: str) -> Index:
    """Retain only the entries below the single path that `selector` matches, and strip that prefix.

    If the path is one entry, that entry is renamed to "tensor" or "value".
    """
    path = _find_single_path(index, selector)
    prefix = f"{path}."
    moves = {name: name[len(prefix) :] for name in index.entries if name.startswith(prefix)}
    if moves:
        layout = _extract_layout(index.layout, prefix) if index.layout else None
    else:
        moves = {path: "tensor" if path in index.tensors else "value"}
        layout = Layout(is_bare=True)
    _validate_scales_included(index, moves)
    return _extract_component(retain_entries(index, moves), prefix).with_changes(
        Renamed(moves),
        entries={new: index.entries[old] for old, new in moves.items()},
        layout=layout,
        module_versions={
            name[len(prefix) :]: version for name, version in index.module_versions.items() if name.startswith(prefix)
        },
    )


def _find_single_path(index: Index, selector: str) -> str:
    paths = find_matched_paths(index.names, selector)
    if len(paths) > 1 or not paths[0]:
        raise SurgeryError(
            f"The prefix {selector!r} matches {format_name_list(paths) or 'the entire checkpoint'}, "
            "but only one part can be extracted.",
            "Specify a single path, "
            f"or use {format_step('keep', selector)} to retain all matches under their current names.",
        )
    return paths[0]


def _validate_scales_included(index: Index, names: Collection[str]) -> None:
    for weight in index.roles.quantized.weights:
        if weight.codes in names and not all(name in names for name in weight.scales):
            raise build_partial_weight_error(weight, weight.codes)


def _extract_component(index: Index, prefix: str) -> Index:
    """If `prefix` is one component of a directory, return `index` with only that component's files and config."""
    component = next((candidate for candidate in list_components(index) if candidate.prefix == prefix), None)
    if component is None or index.directory is None:
        return index
    if component.directory:
        files = {
            name.removeprefix(component.directory): opener
            for name, opener in index.directory.files.items()
            if name.startswith(component.directory)
        }
    else:  # the top-level files are shared by all components
        files = {}
        component = replace(component, file_stem="model")
    directory = DirectoryInfo([replace(component, directory="", prefix="")], files, is_narrowed=True)
    return replace(index, directory=directory, config=get_component_index(index, prefix).config)


def _extract_layout(layout: Layout, prefix: str) -> Layout:
    """Return the part of `layout` below `prefix`, with that prefix as its root."""

    def rebase_location(name: str, parent: str, key: Hashable) -> tuple[str, Hashable]:
        if parent.startswith(prefix):
            return parent[len(prefix) :], key
        return "", name[len(prefix) :]

    containers = {}
    for old_prefix, container in layout.containers.items():
        if old_prefix == prefix:
            containers[""] = replace(container, parent=None, key=None)
        elif old_prefix.startswith(prefix):
            parent, key = rebase_location(old_prefix[:-1], container.parent or "", container.key)
            containers[old_prefix[len(prefix) :]] = replace(container, parent=parent, key=key)
    locations = {
        name[len(prefix) :]: rebase_location(name, parent, key)
        for name, (parent, key) in layout.locations.items()
        if name.startswith(prefix)
    }
    return Layout(containers, locations, pickle_protocol=layout.pickle_protocol)
