"""Compares a checkpoint with its config's model in both directions, and runs that model."""

from collections.abc import Iterator
from functools import cached_property

from ckptsurgeon.contents.components import get_component_index
from ckptsurgeon.contents.config.architecture import (
    Architecture,
    UnbuildableConfigError,
    build_architecture,
    try_build_architecture,
)
from ckptsurgeon.contents.config.keys import declares_model_class
from ckptsurgeon.contents.config.mismatches import (
    Mismatch,
    find_ignored_weights,
    find_shape_mismatches,
    find_unexpected_tensors,
)
from ckptsurgeon.contents.index import Index
from ckptsurgeon.propagation.config.model_edit import ModelEdit
from ckptsurgeon.validation.loadability.config_fixes import ConfigFixer
from ckptsurgeon.validation.loadability.forward_pass import find_forward_error
from ckptsurgeon.validation.loadability.layers import find_layer_count_violations, find_per_layer_tensor_violations
from ckptsurgeon.validation.loadability.messages import build_config_violation, describe_mismatches
from ckptsurgeon.validation.loadability.unknown_model import (
    find_structural_problems,
    find_unverifiable_change_violations,
)
from ckptsurgeon.validation.violation import Violation

# The first layer of T5 has this table and shares it with all others, so a repeat of that layer does not need its own.
_SHARED_BY_FIRST_LAYER = "relative_attention_bias"


def find_model_problems(index: Index) -> list[str]:
    """Describe all mismatches between the single model in `index` and its config, whether or not edits caused them."""
    try:
        architecture = build_architecture(index)
    except UnbuildableConfigError as error:
        return [str(error)]
    if architecture is None:
        return find_structural_problems(index)
    mismatches = find_shape_mismatches(index, architecture)
    mismatches += map(Mismatch, find_ignored_weights(index, architecture))
    if mismatches:
        return describe_mismatches(mismatches, architecture.name)
    forward_error = find_forward_error(index, architecture, None)
    if forward_error:
        return [forward_error]
    return [] if declares_model_class(index.config) else find_structural_problems(index)


def find_restored_snapshot_violations(edit: ModelEdit) -> Iterator[Violation]:
    """Yield a violation if a restored snapshot without a config does not match the destination's config."""
    restored = edit.checkpoint.restore_record
    if restored is None or edit.component.config_file in restored.files:
        return
    replaced = get_component_index(restored.replaced_index, edit.prefix)
    if replaced.shapes == edit.after.shapes:
        return
    old_problems = find_model_problems(replaced)
    problems = [problem for problem in find_model_problems(edit.after) if problem not in old_problems]
    if problems:
        yield build_config_violation(edit, problems)


def find_introduced_violations(edit: ModelEdit) -> Iterator[Violation]:
    """Yield the first violation that `edit` introduced, if any. Later ones are usually its consequences."""
    for violation in _find_violations_in_order(edit):
        yield violation
        return


def _find_violations_in_order(edit: ModelEdit) -> Iterator[Violation]:
    yield from find_layer_count_violations(edit)
    old = try_build_architecture(edit.before)
    try:
        new = build_architecture(edit.after)
    except UnbuildableConfigError as error:
        if old is not None or edit.before.config is None:
            yield build_config_violation(edit, [str(error).rstrip(".")])
        new = None
    if new is None or not declares_model_class(edit.after.config):
        yield from _find_new_structural_violations(edit)
    if new is None:
        yield from find_unverifiable_change_violations(edit)
        return
    baseline = _Baseline(edit, old)
    mismatches = baseline.find_new_mismatches(new)
    if mismatches:
        fix = ConfigFixer(edit, new).find_shape_fix(baseline.find_new_mismatches)
        are_all_unexpected = all(mismatch.expected is None for mismatch in mismatches)
        unexpected = [mismatch.name for mismatch in mismatches] if are_all_unexpected else []
        yield build_config_violation(edit, describe_mismatches(mismatches, new.name), fix, unexpected)
    if old is not None:
        yield from find_per_layer_tensor_violations(edit, old)
    forward_error = find_forward_error(edit.after, new, old)
    if forward_error:
        yield build_config_violation(edit, [forward_error], ConfigFixer(edit, new).find_forward_fix(old))


def _find_new_structural_violations(edit: ModelEdit) -> Iterator[Violation]:
    """Yield a violation for the problems that `edit` introduced and that are detectable without building the model."""
    old_problems = find_structural_problems(edit.before)
    problems = [problem for problem in find_structural_problems(edit.after) if problem not in old_problems]
    if problems:
        yield build_config_violation(edit, problems)


class _Baseline:
    """The mismatches between the checkpoint and `architecture` before the edits, which a save may retain."""

    def __init__(self, edit: ModelEdit, architecture: Architecture | None) -> None:
        self._edit = edit
        self._architecture = architecture

    def find_new_mismatches(self, candidate: Architecture) -> list[Mismatch]:
        """Find the differences between the edited checkpoint and `candidate` that are not in the baseline."""
        mismatches = find_shape_mismatches(self._edit.after, candidate)
        mismatches = [mismatch for mismatch in mismatches if mismatch not in self._mismatches]
        return mismatches + [Mismatch(name) for name in self._find_newly_unexpected_names(candidate)]

    def _find_newly_unexpected_names(self, candidate: Architecture) -> list[str]:
        edit = self._edit
        # Another class rightly ignores the old head, and a config without a class ignores any head.
        is_same_class = self._architecture is not None and self._architecture.name == candidate.name
        if is_same_class and declares_model_class(edit.after.config):
            names = find_unexpected_tensors(edit.after, candidate)
        else:
            names = find_ignored_weights(edit.after, candidate)
        return [name for name in names if not self._was_unexpected_tensor(name) and _SHARED_BY_FIRST_LAYER not in name]

    def _was_unexpected_tensor(self, name: str) -> bool:
        # A packed weight is compared under a name that the file does not have, and so has no origins.
        origins = self._edit.source_names.get(name, [name])
        return bool(origins) and self._unexpected.issuperset(origins)

    @cached_property
    def _mismatches(self) -> set[Mismatch]:
        return set(find_shape_mismatches(self._edit.before, self._architecture)) if self._architecture else set()

    @cached_property
    def _unexpected(self) -> set[str]:
        return set(find_unexpected_tensors(self._edit.before, self._architecture)) if self._architecture else set()
