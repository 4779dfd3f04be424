"""The rename command, which renames entries along with their containers and module versions."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ckptsurgeon.contents.changes import Renamed
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.names.container_moves import rename_containers
from ckptsurgeon.edits.selection import find_implicitly_matched_state
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.names.rename_rules import plan_renames, validate_unique_new_names
from ckptsurgeon.names.segments import with_ancestors
from ckptsurgeon.names.selectors import MatchKind, Selection


def apply_rename_rule(index: Index, old: str, new: str, selected_names: Collection[str] | None) -> Index:
    """Apply the rule `old` -> `new` to `selected_names`, or to all names if `selected_names` is None."""
    moves = plan_renames(index.names, [(old, new)], selected_names)
    if all(name == target for name, target in moves.items()):
        raise SurgeryError(f"Renaming {old!r} to {new!r} changes no name in {index.label}.")
    implicit_state = find_implicitly_matched_state(index, moves)
    if selected_names is not None:
        selection = Selection(dict.fromkeys(moves, MatchKind.INDIRECT), index.entries.keys() - selected_names)
        index = index.with_exclusions(selection, changes_values=False)
    moves = {name: target for name, target in moves.items() if name not in implicit_state}
    add_scale_moves(index, moves)
    return rename_entries(index, moves)


def add_scale_moves(index: Index, moves: dict[str, str]) -> None:
    """Extend `moves` in place with the scales of each quantized weight whose codes it renames."""
    for weight in index.roles.quantized.find_weights_by_codes(moves):
        for name, target in weight.derive_moves(moves[weight.codes]).items():
            moves.setdefault(name, target)


def rename_entries(index: Index, moves: Mapping[str, str]) -> Index:
    """Rename entries by `moves`, which maps old names to new names. Containers and module versions are updated too."""
    moves = {name: target for name, target in moves.items() if name != target}
    validate_unique_new_names({name: moves.get(name, name) for name in index.entries})
    entries = {moves.get(name, name): entry for name, entry in index.entries.items()}
    renamed = index.with_changes(
        Renamed(moves),
        entries=entries,
        layout=rename_containers(index, moves),
        module_versions=rename_module_versions(index, moves),
    )
    return renamed.with_report(Report(written=[new for old, new in moves.items() if old in index.tensors]))


def rename_module_versions(index: Index, moves: Mapping[str, str]) -> dict[str, Any]:
    """Return `index.module_versions` after `moves`. Load hooks look up a module's version by the module's name."""
    if not index.module_versions:
        return {}
    new_prefixes = _map_module_prefixes(moves)
    occupied_prefixes = _collect_prefixes(name for name in index.entries if name not in moves)
    vacated_prefixes = new_prefixes.keys() - occupied_prefixes - {""}
    versions = {prefix: version for prefix, version in index.module_versions.items() if prefix not in vacated_prefixes}
    entry_prefixes = {f"{path}." for path in index.names.paths}
    for prefix, version in index.module_versions.items():
        if prefix in new_prefixes:
            versions[new_prefixes[prefix]] = version
        elif prefix and prefix not in entry_prefixes:  # a module without tensors is renamed with its parent
            parent = _join_prefix(prefix.split(".")[:-2])
            if parent in new_prefixes and parent not in occupied_prefixes:
                new_prefixes[prefix] = new_prefixes[parent] + prefix[len(parent) :]
                versions.pop(prefix, None)
                versions.setdefault(new_prefixes[prefix], version)
    return versions


def _map_module_prefixes(moves: Mapping[str, str]) -> dict[str, str]:
    """Map the old prefix of each renamed module to its new prefix, by stripping common trailing segments."""
    new_prefixes: dict[str, str] = {}
    for old, new in moves.items():
        old_segments = old.split(".")
        new_segments = new.split(".")
        while old_segments and new_segments:
            is_same_key = old_segments.pop() == new_segments.pop()
            new_prefixes.setdefault(_join_prefix(old_segments), _join_prefix(new_segments))
            if not is_same_key or old_segments[-1:] != new_segments[-1:]:
                break
    return new_prefixes


def _collect_prefixes(names: Iterable[str]) -> set[str]:
    return {f"{path}." for path in with_ancestors(names)}


def _join_prefix(segments: list[str]) -> str:
    return "".join(f"{segment}." for segment in segments)
