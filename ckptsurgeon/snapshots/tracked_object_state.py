"""Recording and restoring the objects in a manager's `also`."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from ckptsurgeon.edits.values.partial_update import PartialUpdate
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.snapshots import record_keys, tracked_members
from ckptsurgeon.snapshots.in_place import InPlaceCopier, walk_nested_values, walk_tensors
from ckptsurgeon.snapshots.tracked_members import MemberPath, RecordedMember
from ckptsurgeon.snapshots.weight_copies import CopyMap, find_weight_copies, plan_weight_copy_restore

type RestoreAction = Callable[[], None]


class TrackedObjectState:
    """The objects in `also`, and the copies of the model's weights that were found in them."""

    def __init__(self, objects: Sequence[Any]) -> None:
        for member in objects:
            tracked_members.validate_member(member)
        self.objects = objects
        self._copies: dict[MemberPath, CopyMap] = {}
        self._tensor_counts: dict[MemberPath, int] = {}  # each member's tensor count at its last search
        self._first_values: dict[tuple[MemberPath, str], Any] = {}  # the first object seen at each path in a dict

    def list_members(self) -> dict[MemberPath, Any]:
        return dict(tracked_members.walk_members(dict(enumerate(self.objects))))

    def get_tensor_ids(self) -> set[int]:
        """Return the `id` of each tensor that is a member, a member's parameter, or a value in a dict."""
        tensor_ids: set[int] = set()
        for member in self.list_members().values():
            if isinstance(member, nn.Module):
                tensor_ids.update(map(id, member.parameters()))
            else:
                tensor_ids.update(id(tensor) for _, tensor in walk_tensors(member))
        return tensor_ids

    def scan_members(self, view: ModelView) -> None:
        """Find each member's copies of the weights of `view`, and record the original values of each dict.

        This runs when a snapshot is taken, since the weights may be NaN by the time of a restore.
        """
        for path, member in self.list_members().items():
            if tracked_members.is_plain_dict(member):
                for value_path, value in walk_nested_values(tracked_members.get_member_state(member)):
                    self._first_values.setdefault((path, value_path), value)
            elif self._tensor_counts.get(path):
                continue
            tensors = dict(walk_tensors(tracked_members.get_member_state(member)))
            if len(tensors) != self._tensor_counts.get(path, 0):
                self._tensor_counts[path] = len(tensors)
                self._copies[path] = find_weight_copies(view, tensors)

    def record_members(self) -> list[tracked_members.MemberRecord]:
        return [tracked_members.record_member(member) for member in self.objects]

    def record_weight_copies(self, names: Container[str]) -> dict[MemberPath, dict[str, torch.Tensor]]:
        """Return each member's copies of the model tensors in `names`, for a partial snapshot."""
        recorded = {}
        for path, member in self.list_members().items():
            copies = self._select_weight_copy_paths(path, names)
            if copies:
                tensors = walk_tensors(tracked_members.get_member_state(member))
                recorded[path] = {key: tensor.detach().clone() for key, tensor in tensors if key in copies}
        return recorded

    def _select_weight_copy_paths(self, path: MemberPath, names: Container[str]) -> set[str]:
        return {tensor_path for tensor_path, name in self._copies.get(path, {}).items() if name in names}

    def plan_complete_restore(
        self, recorded_members: Sequence[RecordedMember], skipped_ids: Container[int], undo: ExitStack
    ) -> list[RestoreAction]:
        """Load the `recorded_members` that are not dicts, and return the actions that restore the dicts.

        A member's loader may reject its state, so it runs now, while `undo` can still revert the other members.
        """
        actions: list[RestoreAction] = []
        for path, member, state in recorded_members:
            if tracked_members.is_plain_dict(member):
                actions.append(
                    partial(
                        tracked_members.restore_dict_member,
                        member,
                        state,
                        self._create_copier(path, member),
                        skipped_ids,
                    )
                )
            else:
                _load_state_with_undo(member, state, undo)
        return actions

    def _create_copier(self, path: MemberPath, member: Any) -> InPlaceCopier:
        """Return a copier that overwrites only the parameters and the original values of the dict `member`.

        Other values are replaced, since a key that was reassigned may refer to a view of the dataset.
        """
        writable_ids = {
            id(value)
            for value_path, value in walk_nested_values(tracked_members.get_member_state(member))
            if isinstance(value, nn.Parameter) or self._first_values.get((path, value_path)) is value
        }
        return InPlaceCopier(writable_ids)

    def plan_partial_restore(
        self,
        recorded_state: Mapping[str, Any],
        restored_names: Collection[str],
        partial_update: PartialUpdate,
        skipped_ids: Container[int],
        undo: ExitStack,
    ) -> list[RestoreAction]:
        """Plan to restore the members' copies of `restored_names`. `recorded_state` is the recorded training state."""
        affected_members = self._find_members_with_copies(restored_names, skipped_ids)
        can_load_complete_state = partial_update.is_full and recorded_state.get(record_keys.MEMBER_RECORDS)
        member_states = self._get_member_states(recorded_state, skipped_ids) if affected_members else {}
        actions: list[RestoreAction] = []
        for path, member in affected_members.items():
            if path not in member_states:
                raise SurgeryError(
                    f"The {type(member).__name__} in also=[...] contains a copy of the restored weights, such as an "
                    "EMA, but the snapshot did not record it.",
                    "Pass it as skip= to restore the weights without it.",
                )
            copies = self._select_weight_copy_paths(path, restored_names)
            tensors = dict(walk_tensors(member_states[path]))
            has_only_copies = all(key in copies for key, tensor in tensors.items() if tensor.ndim)
            if has_only_copies and can_load_complete_state and not tracked_members.is_plain_dict(member):
                _load_state_with_undo(
                    member, member_states[path], undo
                )  # with its counters, such as SWA's `n_averaged`
            else:
                recorded_copies = {key: tensors[key] for key in copies & tensors.keys()}
                actions.append(plan_weight_copy_restore(member, recorded_copies, partial_update))
        return actions

    def _find_members_with_copies(self, names: Container[str], skipped_ids: Container[int]) -> dict[MemberPath, Any]:
        return {
            path: member
            for path, member in self.list_members().items()
            if id(member) not in skipped_ids and self._select_weight_copy_paths(path, names)
        }

    def _get_member_states(
        self, recorded_state: Mapping[str, Any], skipped_ids: Container[int]
    ) -> Mapping[MemberPath, Any]:
        """Return each member's state from `recorded_state`, or only its weight copies if the snapshot is partial."""
        records = recorded_state.get(record_keys.MEMBER_RECORDS)
        if not records:
            recorded_copies: Mapping[MemberPath, Any] = recorded_state.get(record_keys.WEIGHT_COPIES, {})
            return recorded_copies
        return {
            path: state[record_keys.DICT_VALUES] if tracked_members.is_plain_dict(member) else state
            for path, member, state in tracked_members.pair_members_with_records(self.objects, records, skipped_ids)
            or ()
        }


def _load_state_with_undo(member: Any, state: Any, undo: ExitStack) -> None:
    undo.callback(tracked_members.load_member_state, member, tracked_members.copy_member_state(member))
    try:
        tracked_members.load_member_state(member, state)
    except Exception as error:
        raise SurgeryError(f"The {type(member).__name__} rejected its recorded state: {error}") from error
