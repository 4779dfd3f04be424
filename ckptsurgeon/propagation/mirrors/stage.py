"""Applies the weights' edits to their copies and state. `validation.dependents` rejects remaining differences."""

from collections.abc import Iterable, Iterator, Sequence

from ckptsurgeon.contents.changes import Added, Copied, Modified, Recombined, Removed, Renamed, ValueChange
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.mirrors.mirror import PROPAGATED_RELATIONS, Mirror, Relation, is_sibling_module
from ckptsurgeon.contents.mirrors.search import MirrorSearch
from ckptsurgeon.contents.report import Report
from ckptsurgeon.errors import escape_control_characters
from ckptsurgeon.names.folding import suggest_selector
from ckptsurgeon.names.segments import iter_prefixes
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.propagation.mirrors.history import EditHistory, MirrorComparison
lazy from ckptsurgeon.propagation.mirrors.list_order import find_rebuildable_list, find_reordered_sources, renumber_list
lazy from ckptsurgeon.propagation.mirrors.replay import EditReplay


def propagate_to_mirrors(index: Index) -> Index:
    history = EditHistory(index)
    for mirror in find_affected_mirrors(history):
        comparison = compare_mirror(history, mirror)
        differences = comparison.differing_structure + comparison.differing_values + comparison.missing_insertions
        if not differences and not find_reordered_sources(comparison):
            continue
        relation = index.get_analysis(MirrorSearch).classify_mirror(mirror)
        if relation not in PROPAGATED_RELATIONS or not mirror.is_aligned:
            continue
        propagated = _propagate_to_mirror(comparison, relation)
        if propagated is not history.index:
            history = EditHistory(propagated.with_report(Report(notes=[_describe_propagation(comparison, relation)])))
    return history.index


def find_affected_mirrors(history: EditHistory) -> list[Mirror]:
    """Find the mirrors of the tensors edited in `history`, regardless of their relation."""
    index = history.index
    if not index.get_analysis(MirrorSearch).may_have_mirrors:
        return []
    sources = history.affected_tensors
    has_same_edit_everywhere = not _changes_structure(index) and len(sources) == len(index.original.tensors)
    return [] if has_same_edit_everywhere else index.get_analysis(MirrorSearch).find_mirrors(sources)


def compare_mirror(history: EditHistory, mirror: Mirror) -> MirrorComparison:
    index = history.index
    is_sibling = is_sibling_module(index.original, mirror)
    return MirrorComparison(history, mirror, compares_names=not is_sibling)


def build_selector(history: EditHistory, origins: Iterable[str]) -> str:
    """Build a selector for the current entries derived from `origins`."""
    names = dict.fromkeys(output for origin in origins for output in history.index.get_derived_names(origin))
    return escape_control_characters(suggest_selector(names, history.index.entries))


def build_mirror_selector(history: EditHistory, mirror: Mirror) -> str:
    """Build a selector for `mirror`, extended to its enclosing optimizer or per-weight dicts, if any."""
    optimizer_names = history.index.get_analysis(MirrorSearch).find_enclosing_optimizer(
        next(iter(mirror.pairs.values()))
    )
    if optimizer_names:
        return build_selector(history, optimizer_names)
    if mirror.pattern is None or not mirror.pattern.suffix.startswith("."):
        return build_selector(history, mirror.pairs.values())
    state_prefixes = {name.removesuffix(mirror.pattern.suffix) + "." for name in mirror.pairs.values()}
    entries = history.index.original.entries
    return build_selector(history, (name for name in entries if not state_prefixes.isdisjoint(iter_prefixes(name))))


def _changes_structure(index: Index) -> bool:
    reshapes = (isinstance(change, Modified) and any(map(callable, change.steps.values())) for change in index.changes)
    return index.has_change(Renamed, Removed, Added, Copied, Recombined) or any(reshapes)


def _propagate_to_mirror(comparison: MirrorComparison, relation: Relation) -> Index:
    index = comparison.history.index
    sources = list(filter(comparison.has_original_structure, comparison.differing_structure))
    is_copy = relation is not Relation.STATE
    list_prefix = find_rebuildable_list(comparison) if find_reordered_sources(comparison) else None
    if list_prefix is not None:
        replay = EditReplay(comparison, list(comparison.pairs), is_copy=is_copy, list_prefix=list_prefix)
        index = renumber_list(replay.apply_changes(), list_prefix, replay.targets)
    elif sources or comparison.missing_insertions:
        index = EditReplay(comparison, sources, is_copy=is_copy).apply_changes()
    if relation is Relation.MASTER and comparison.differing_values:
        index = _update_master_weights(EditHistory(index), comparison.mirror, comparison.differing_values)
    return index


def _update_master_weights(history: EditHistory, mirror: Mirror, sources: Sequence[str]) -> Index:
    """Copy the new values of `sources` to `mirror`. Otherwise the first optimizer step would undo the edit."""
    index = history.index
    values = {}
    for output, target in _iter_current_name_pairs(history, mirror, sources):
        if index.shapes[output] == index.shapes[target]:
            values[target] = cast_lazy_tensor(index.tensors[output].data, index.tensors[target].data.dtype, target)
    return index.with_data(values, ValueChange.BLENDED)


def _iter_current_name_pairs(history: EditHistory, mirror: Mirror, sources: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the current names of each of `sources` and its mirror, if each is still one tensor."""
    for source in sources:
        outputs = history.index.get_derived_names(source)
        targets = history.index.get_derived_names(mirror.pairs[source])
        if len(outputs) == len(targets) == 1:
            yield outputs[0], targets[0]


def _describe_propagation(comparison: MirrorComparison, relation: Relation) -> str:
    path = build_mirror_selector(comparison.history, comparison.mirror)
    model = escape_control_characters(comparison.source_prefix[:-1]) or "the weights"
    pattern = comparison.mirror.pattern
    is_state = relation is Relation.STATE or (pattern is not None and pattern.suffix.startswith("."))
    kind = "state for" if is_state else "a copy of"
    return f"{path} is {kind} {model}, so the same edit was applied to it"
