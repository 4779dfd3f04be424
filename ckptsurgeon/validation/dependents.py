"""Dependents: every tensor that depends on an edited tensor is updated, removed or declared independent.

Propagation runs first. This compares the result again, so a mirror that could not be updated is an error.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from ckptsurgeon.contents.changes import Copied, Modified, Removed, Renamed, ValueChange
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import escape_control_characters, format_option, format_step
from ckptsurgeon.formats.huggingface.file_names import is_training_file
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.validation.violation import PlannedOutput, Violation
lazy from ckptsurgeon.contents.mirrors.mirror import Relation
lazy from ckptsurgeon.contents.mirrors.search import MirrorSearch
lazy from ckptsurgeon.propagation.mirrors.history import EditHistory, MirrorComparison
lazy from ckptsurgeon.propagation.mirrors.list_order import find_moved_parameters, find_reordered_sources
lazy from ckptsurgeon.propagation.mirrors.stage import (
    build_mirror_selector,
    build_selector,
    compare_mirror,
    find_affected_mirrors,
)
lazy from ckptsurgeon.propagation.routers import find_stale_routers
lazy from ckptsurgeon.validation.dependent_files import (
    find_stale_optimizer_file_violations,
    iter_retained_file_histories,
)


class _StaleDependent(NamedTuple):
    first_name: str  # the original name of its first tensor
    selector: str
    problem: str  # completes "SELECTOR in CHECKPOINT ..."
    is_editable: bool  # whether the user can apply the same edit to it


def find_violations(index: Index, output: PlannedOutput | None) -> Iterator[Violation]:
    if not index.changes:
        return
    history = EditHistory(index)
    if not index.is_only_cast:
        yield from _find_stale_dependent_violations(history, output)
    yield from _find_probable_state_violations(history)


def _find_stale_dependent_violations(history: EditHistory, output: PlannedOutput | None) -> Iterator[Violation]:
    index = history.index
    keeps_optimizer = output is not None and output.request.optimizer == "keep"
    for dependent in _find_stale_mirrors(history):
        yield _build_violation(index, dependent)
    if not keeps_optimizer:
        for dependent in _find_stale_flat_mirrors(history):
            yield _build_violation(index, dependent)
    if not keeps_optimizer and output is not None:
        yield from _find_retained_file_violations(history, output)
        yield from find_stale_optimizer_file_violations(history, output)
    if index.has_change(Renamed, Removed, Copied):
        yield from _find_router_violations(index)


def _find_stale_mirrors(history: EditHistory) -> Iterator[_StaleDependent]:
    for mirror in find_affected_mirrors(history):
        yield from _find_mirror_differences(compare_mirror(history, mirror))


def _find_retained_file_violations(history: EditHistory, output: PlannedOutput) -> Iterator[Violation]:
    for file_name, extended in iter_retained_file_histories(history, output):
        dependents = chain(_find_stale_mirrors(extended), _find_stale_flat_mirrors(extended))
        dependent = next((item for item in dependents if item.first_name.startswith(f"{file_name}.")), None)
        if dependent is None:
            continue
        removal = f"Omit it with {format_option('weights_only')}"
        if not is_training_file(file_name):
            removal = "Move it out of the directory"
        yield Violation(
            f"{escape_control_characters(file_name)} in {history.index.label} {dependent.problem}.",
            f"{removal}. To update that file manually, pass {format_option('optimizer', 'keep')}.",
        )


def _find_mirror_differences(comparison: MirrorComparison) -> Iterator[_StaleDependent]:
    history = comparison.history
    mirror = comparison.mirror
    structural = comparison.differing_structure + comparison.missing_insertions
    structural += find_reordered_sources(comparison)
    if not structural and not comparison.differing_values:
        return
    relation = history.index.get_analysis(MirrorSearch).classify_mirror(mirror)
    if relation is Relation.INDEPENDENT:
        return
    edited = structural or comparison.differing_values
    if not structural and relation in (Relation.STATE, Relation.PROBABLE_STATE):
        # Training continues from blended weights with the same state, as it does with a known optimizer.
        edited = list(filter(history.has_unrelated_values, edited))
    if not edited:
        return
    description = {
        Relation.COPY: "is a copy of the edited weights",
        Relation.MASTER: "contains the master copies of the edited weights",
        Relation.STATE: "is state for the edited weights",
        Relation.PROBABLE_STATE: "has the shapes of the edited weights and may be their optimizer state",
        Relation.UNDECIDED: "has the shapes of the edited weights and may depend on them",
    }[relation]
    consequence = "would not be updated for the edit of" if structural else "would keep its old values for"
    problem = f"{description}. It {consequence} {format_name_list(edited, 2)}"
    first_name = next(iter(mirror.pairs.values()))
    yield _StaleDependent(first_name, build_mirror_selector(history, mirror), problem, is_editable=True)


def _find_stale_flat_mirrors(history: EditHistory) -> Iterator[_StaleDependent]:
    index = history.index
    if not index.get_analysis(MirrorSearch).may_have_flat_mirrors:
        return
    sources = history.affected_tensors
    if not sources:
        return
    independent = index.independent_names
    for mirror in index.get_analysis(MirrorSearch).find_flat_mirrors(sources):
        untouched = [
            name
            for name in mirror.names
            if history.index.get_derived_names(name)
            and name not in independent
            and not (history.has_new_values(name) or history.count_reshapes(name))
        ]
        if not untouched or not any(map(history.index.get_derived_names, mirror.sources)):
            continue
        edited = _find_edited_sources(history, mirror.sources, untouched[0])
        if edited:
            problem = "is a flat copy of the weights or their optimizer state, and cannot be updated for the edit of"
            selector = build_selector(history, untouched)
            yield _StaleDependent(untouched[0], selector, f"{problem} {format_name_list(edited, 2)}", is_editable=False)


def _find_edited_sources(history: EditHistory, sources: list[str], mirror_name: str) -> list[str]:
    """Find the `sources` that were changed or reordered by a step that did not exclude `mirror_name`."""
    edited = [name for name in sources if history.has_new_values(name) or history.count_reshapes(name)]
    return [
        name
        for name in edited or find_moved_parameters(history, "", sources)
        if not history.is_name_excluded(name, mirror_name, from_values=True)
        and not history.is_name_excluded(name, mirror_name, from_values=False)
    ]


def _find_probable_state_violations(history: EditHistory) -> Iterator[Violation]:
    """Yield a violation for probable optimizer state that `history` casts or blends together with the weights."""
    index = history.index
    value_edits = [
        change
        for change in index.changes
        if isinstance(change, Modified)
        and not {ValueChange.CAST, ValueChange.BLENDED}.isdisjoint(change.steps.values())
    ]
    if not value_edits:
        return
    independent = index.independent_names
    for mirror in index.get_analysis(MirrorSearch).probable_state:
        pairs = [
            ({source, *history.index.get_derived_names(source)}, {name, *history.index.get_derived_names(name)})
            for source, name in mirror.pairs.items()
            if history.index.get_derived_names(name) and name not in independent
        ]
        if any(
            not sources.isdisjoint(change.steps) and not names.isdisjoint(change.steps)
            for change in value_edits
            for sources, names in pairs
        ):
            selector = build_mirror_selector(history, mirror)
            yield Violation(
                f"{selector} in {index.label} may be optimizer state, which must not be cast or blended with the "
                "weights: it has their shapes, but its values do not resemble a model's.",
                f"Exclude it with {format_option('exclude', selector)}. "
                f"If it is a model, use {format_option('independent', selector)}.",
            )


def _find_router_violations(index: Index) -> Iterator[Violation]:
    for router in find_stale_routers(index):
        indices = ",".join(map(str, router.order))
        yield Violation(
            f"{format_name_list([router.name])} in {index.label} may have a slice for each item of "
            f"{format_name_list([router.list_prefix[:-1]])}, and those slices would not be reordered.",
            f"Reorder them with {format_step('pick', router.name, indices)} along the dimension of the items. "
            f"If it has no such slices, use {format_option('independent', router.name)}.",
        )


def _build_violation(index: Index, dependent: _StaleDependent) -> Violation:
    selector = dependent.selector
    removal = format_step("drop", selector)
    advice = f"Remove it with {removal}"
    if dependent.is_editable:
        advice = f"Apply the same edit to it, or remove it with {removal}"
    return Violation(
        f"{selector} in {index.label} {dependent.problem}.",
        f"{advice}. To save it unchanged, pass {format_option('independent', selector)}.",
    )
