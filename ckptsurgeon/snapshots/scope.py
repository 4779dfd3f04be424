"""A manager's scope: the part of the model that it records and restores."""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch import nn

from ckptsurgeon.contents.snapshot import Snapshot
from ckptsurgeon.errors import SurgeryError, issue_warning
from ckptsurgeon.model.structure.selectors import ModelNames
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.selectors import Selection, Selector, includes_role

_TRAINABLE_SELECTOR = "is:trainable"


@dataclass
class SnapshotScope:
    """A manager's own `only` and `exclude`, which are matched again at each call.

    A parameter in `once_trainable` still matches `is:trainable` after it is frozen, so that it can still be restored.
    In `only`, `is:trainable` also matches buffers, because training changes running statistics without a gradient.
    """

    only: Selector | None = None
    exclude: Selector | None = None
    once_trainable: set[str] = field(default_factory=set)

    @property
    def is_limited(self) -> bool:
        return self.only is not None or self.exclude is not None

    def select_names(
        self, view: ModelView, names: Collection[str], only: Selector | None, exclude: Selector | None
    ) -> Selection:
        """Return the `names` that a call's own `only` and `exclude` select within the scope."""
        model_names = ModelNames(view, names)
        buffers = _find_mutable_buffers(view) if self._has_trainable_selector(only) else set()
        names_with_buffers = ModelNames(view, names, buffers) if buffers else model_names
        selection = names_with_buffers.select_names(only)
        if exclude is not None:
            selection = selection.without_names(model_names.find_matches(exclude))
        if not self.is_limited:
            return selection
        names_in_scope = set(ModelNames(view, names, self.once_trainable | buffers).select_names(self.only).selected)
        if self.exclude is not None:
            names_in_scope.difference_update(model_names.find_matches(self.exclude))
        selected = {name: match_kind for name, match_kind in selection.selected.items() if name in names_in_scope}
        if not selected:
            scope_description = format_name_list(name for name in names if name in names_in_scope) or "no names"
            raise SurgeryError(
                f"{format_name_list(selection.selected)} is outside the scope of this SnapshotManager.",
                f"The scope contains {scope_description}.",
            )
        return Selection(selected, selection.excluded)

    def _has_trainable_selector(self, only: Selector | None) -> bool:
        return includes_role(self.only, _TRAINABLE_SELECTOR) or includes_role(only, _TRAINABLE_SELECTOR)

    def exclude_unrecorded_buffers(
        self, view: ModelView, snapshot: Snapshot, selection: Selection, only: Selector | None
    ) -> Selection:
        """Return `selection` without its buffers if `snapshot` contains no buffers.

        Earlier releases recorded only parameters for `is:trainable`.
        """
        if snapshot.is_complete or not self._has_trainable_selector(only):
            return selection
        buffers = _find_mutable_buffers(view)
        unrecorded = [name for name in selection.selected if name in buffers and name in view.tensors]
        if not 0 < len(unrecorded) < len(selection.selected) or not buffers.isdisjoint(snapshot.weights.tensors):
            return selection
        if snapshot.is_scoped or only is not None:  # otherwise a partial snapshot restores only what it contains
            issue_warning(
                f"The {snapshot.weights.label} did not record {format_name_list(unrecorded)}, which are not restored."
            )
        return Selection(selection.without_names(set(unrecorded)).selected, selection.excluded)


def _find_mutable_buffers(view: ModelView) -> set[str]:
    """Return the buffer names of `view`, except the codes and scales of quantized weights.

    Constant buffers are included: snapshots share them, so they are stored only once.
    """
    buffers = {name for name, tensor in view.tensors.items() if not isinstance(tensor, nn.Parameter)}
    if buffers and view.may_be_quantized:
        buffers.difference_update(ModelDestination(view, view.state).quantized)
    return buffers | view.non_persistent.keys()
