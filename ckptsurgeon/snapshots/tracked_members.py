"""The members of a manager's `also`: how the state of each kind is read, recorded and loaded.

A member is a tensor, a random generator, an object with `state_dict` and `load_state_dict`, or a dict. The generators
and stateful objects within a dict are members too; the dict's own state is its other values.
"""

import copy
import random
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ckptsurgeon.devices import device_transfer
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.snapshots import record_keys
from ckptsurgeon.snapshots.in_place import InPlaceCopier, walk_tensors

type MemberPath = tuple[Any, ...]
"""A member's index in `also`, followed by its keys within dicts."""

type MemberRecord = tuple[str, Any]
"""A member's type name and a copy of its state. A dict's state has its plain values and its members' records."""

PLAIN_DICT_TYPE_NAME = "dict"  # the type name in the record of a dict of any class
_INSPECTED_ITEM_COUNT = 64  # only this many items of a list are inspected, since it may be a long loss history
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class RecordedMember(NamedTuple):
    path: MemberPath
    member: Any
    state: Any


def _has_state_dict(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_plain_dict(value: object) -> bool:
    return isinstance(value, dict) and not _has_state_dict(value)


def _is_nested_member(value: Any) -> bool:
    """Whether `value`, from a dict in `also`, is restored through its own methods instead of replaced by a copy."""
    if is_plain_dict(value):
        return any(map(_is_nested_member, value.values()))
    if isinstance(value, (list, tuple)) and any(map(_is_nested_member, value[:_INSPECTED_ITEM_COUNT])):
        type_names = ", ".join(sorted({type(item).__name__ for item in value[:_INSPECTED_ITEM_COUNT]}))
        raise SurgeryError(
            f"A dict in also=[...] contains a list of stateful objects (item types: {type_names}), which a restore "
            "would replace with copies.",
            "Store each object under its own key in the dict.",
        )
    return isinstance(value, _GENERATORS) or _has_state_dict(value)


def _get_nested_members(member: Any) -> dict[Any, Any]:
    return {key: value for key, value in member.items() if _is_nested_member(value)} if is_plain_dict(member) else {}


def validate_member(member: object) -> None:
    if not isinstance(member, (torch.Tensor, dict, *_GENERATORS)) and not _has_state_dict(member):
        raise SurgeryError(
            f"A {type(member).__name__} has no state_dict and load_state_dict, so it cannot be used in also=[...].",
            'Store plain values in a dict, such as progress = {"step": 0}, and pass the dict in also=[...].',
        )


def walk_members(members: Mapping[Any, Any], parent: MemberPath = ()) -> Iterator[tuple[MemberPath, Any]]:
    """Yield `members` and, recursively, the members within their dicts."""
    for key, member in members.items():
        yield (*parent, key), member
        yield from walk_members(_get_nested_members(member), (*parent, key))


def get_member_state(member: Any) -> Any:
    """Return the state of `member`, without its nested members. The result may refer to live tensors."""
    if isinstance(member, torch.Tensor):
        return member
    if isinstance(member, np.random.Generator):
        return member.bit_generator.state
    if isinstance(member, np.random.RandomState):
        return member.get_state(legacy=False)
    if isinstance(member, torch.Generator):
        return member.get_state()
    if isinstance(member, random.Random):
        return member.getstate()
    if is_plain_dict(member):
        return {key: value for key, value in member.items() if not _is_nested_member(value)}
    return member.state_dict()


def load_member_state(member: Any, state: Any) -> None:
    """Load `state` into `member`, which must not be a plain dict."""
    if isinstance(member, torch.Tensor):
        device_transfer.copy_tensor_blocking(member.detach(), state)
    elif isinstance(member, np.random.Generator):
        member.bit_generator.state = state
    elif isinstance(member, (torch.Generator, np.random.RandomState)):
        member.set_state(state)
    elif isinstance(member, random.Random):
        member.setstate(state)
    elif isinstance(member, torch.nn.Module):
        member.load_state_dict(state)
    else:
        # `load_state_dict` may retain the tensors of `state`, which a store reads to the CPU, so move them first.
        on_current_devices = InPlaceCopier(writable_ids=()).copy_value(member.state_dict(), state)
        member.load_state_dict(on_current_devices)


def restore_dict_member(
    member: dict[Any, Any], state: Mapping[str, Any], copier: InPlaceCopier, skipped_ids: Container[int]
) -> None:
    """Restore the recorded keys and values of `member`, except the values whose `id` is in `skipped_ids`."""
    skipped_keys = {key for key, value in member.items() if id(value) in skipped_ids}
    retained_keys = skipped_keys | state[record_keys.NESTED_MEMBERS].keys()
    for key in member.keys() - state[record_keys.DICT_VALUES].keys() - retained_keys:
        del member[key]
    for key, value in state[record_keys.DICT_VALUES].items():
        if key not in retained_keys:
            member[key] = copier.copy_value(member.get(key), value)


def copy_member_state(member: Any) -> Any:
    state = get_member_state(member)
    if not isinstance(member, torch.Tensor) and not is_plain_dict(member):
        return copy.deepcopy(state)
    # `deepcopy` rejects a tensor with a grad_fn, such as a loss, and copies the whole storage of a view.
    clones = {id(tensor): tensor.detach().clone() for _, tensor in walk_tensors(state)}
    return copy.deepcopy(state, clones)


def get_type_name(member: Any) -> str:
    return PLAIN_DICT_TYPE_NAME if is_plain_dict(member) else type(member).__name__


def record_member(member: Any) -> MemberRecord:
    state = copy_member_state(member)
    if is_plain_dict(member):
        nested_records = {key: record_member(value) for key, value in _get_nested_members(member).items()}
        state = {record_keys.DICT_VALUES: state, record_keys.NESTED_MEMBERS: nested_records}
    return get_type_name(member), state


def pair_members_with_records(
    members: Sequence[Any], records: Sequence[MemberRecord], skipped_ids: Container[int]
) -> list[RecordedMember] | None:
    """Pair each member that is not in `skipped_ids`, at any depth, with its recorded state.

    Returns None if the types in `records` do not match `members`. `records` need not include the skipped members.
    """
    recorded_types = [type_name for type_name, _ in records]
    all_indices = range(len(members))
    unskipped_indices = [index for index in all_indices if id(members[index]) not in skipped_ids]
    if not unskipped_indices:
        return []
    for indices in (all_indices, unskipped_indices):
        if [get_type_name(members[index]) for index in indices] == recorded_types:
            recorded_members: list[RecordedMember] = []
            for index, (_, state) in zip(indices, records, strict=True):
                recorded_members += _pair_nested_records((index,), members[index], state, skipped_ids)
            return recorded_members
    return None


def _pair_nested_records(
    path: MemberPath, member: Any, state: Any, skipped_ids: Container[int]
) -> Iterator[RecordedMember]:
    if id(member) in skipped_ids:
        return
    yield RecordedMember(path, member, state)
    if not is_plain_dict(member):
        return
    for key, (type_name, nested_state) in state[record_keys.NESTED_MEMBERS].items():
        current_type_name = get_type_name(member.get(key))
        if current_type_name != type_name:
            actual = f"has the type {current_type_name}" if key in member else "is missing"
            raise SurgeryError(
                f"The snapshot recorded a {type_name} under {key!r} in a dict in also=[...], but that entry {actual}.",
                f"Assign a {type_name} to {key!r} before the restore, which loads the recorded state into it.",
            )
        yield from _pair_nested_records((*path, key), member[key], nested_state, skipped_ids)
