"""A scheduler and its optimizer's learning rates are one state: both are restored, or neither.

Most schedulers compute the next rate from the current one, so restoring only one of the two makes the rate diverge.
"""

import copy
import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.model.optimizers.wrappers import flatten_optimizer, unwrap_optimizer
from ckptsurgeon.snapshots.in_place import GroupWriter

_MAX_NESTING_DEPTH = 4  # the number of attributes and lists searched between a member of `also` and a scheduler
_MAX_LIST_LENGTH = 64  # a longer list is data, not a list of schedulers
_RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_MOMENTUM_KEYS = ("momentum", "betas", "base_momentum", "max_momentum")


def is_optimizer(value: object) -> bool:
    return hasattr(value, "param_groups")


def find_schedulers(value: Any, depth: int = _MAX_NESTING_DEPTH) -> Iterator[Any]:
    """Yield the schedulers that `value` is or contains, as `SequentialLR` and accelerate's wrapper do."""
    children: Collection[Any]
    if isinstance(value, (list, tuple)):
        children = value if len(value) <= _MAX_LIST_LENGTH else ()
    elif hasattr(value, "load_state_dict") and not isinstance(value, nn.Module) and not is_optimizer(value):
        attributes = getattr(value, "__dict__", {})
        if is_optimizer(attributes.get("optimizer")):
            yield value
        children = attributes.values()
    else:
        children = ()
    if depth > 0:
        for child in children:
            yield from find_schedulers(child, depth - 1)


def is_scheduler_of(scheduler: Any, optimizer: Optimizer) -> bool:
    scheduled = unwrap_optimizer(vars(scheduler).get("optimizer"))
    return is_optimizer(scheduled) and not set(map(id, flatten_optimizer(scheduled))).isdisjoint(
        map(id, flatten_optimizer(optimizer))
    )


def has_scheduler_of(member: Any, optimizer: Optimizer) -> bool:
    return any(is_scheduler_of(scheduler, optimizer) for scheduler in find_schedulers(member))


def validate_optimizers_tracked(members: Collection[Any], optimizers: Sequence[Optimizer]) -> None:
    """Raise if a scheduler in `members` belongs to an optimizer that is not in `optimizers`."""
    for member in members:
        is_torch_scheduler = hasattr(member, "get_last_lr") and any(find_schedulers(member))
        if is_torch_scheduler and not any(has_scheduler_of(member, optimizer) for optimizer in optimizers):
            raise SurgeryError(
                f"The {type(member).__name__} is in also=[...], but its optimizer was not passed. A restore would "
                "reset the schedule but not the learning rate, from which the scheduler computes the next rate.",
                "Pass its optimizer as optimizer=, or remove the scheduler from also=[...].",
            )


@dataclass
class SchedulerValidator:
    """Rejects a scheduler of one optimizer that is not in `also`.

    An optimizer does not refer to its schedulers, and `initial_lr` is unreliable: it outlives a scheduler, manual
    schedules set it, and `ReduceLROnPlateau` does not. So the live objects are searched, which costs about one
    full garbage collection: at the first call, when the groups gain a key, and when the rates first change.
    """

    optimizer: Optimizer
    _group_keys: set[str] = field(default_factory=set)  # the keys of the groups at the last search
    _unchanged_rates: list[str] | None = field(default_factory=list)  # None once the rates have changed

    def validate_schedulers(self, members: Collection[Any]) -> None:
        """Raise if `optimizer` has a scheduler outside `members`. Searches only if the groups have changed."""
        group_keys = self._get_group_keys()
        rates = None if self._unchanged_rates is None else self._get_learning_rates()
        if group_keys <= self._group_keys and rates == self._unchanged_rates:
            return
        self._validate_schedulers_tracked(members)
        self._group_keys = group_keys
        if rates != self._unchanged_rates:
            self._unchanged_rates = None if self._unchanged_rates else rates

    def discard_removed_keys(self) -> None:
        """Discard the group keys that a restore has removed, so that adding them again triggers a new search."""
        self._group_keys &= self._get_group_keys()

    def _get_group_keys(self) -> set[str]:
        return set().union(*self.optimizer.param_groups)

    def _get_learning_rates(self) -> list[str]:
        return [repr(group.get("lr")) for group in self.optimizer.param_groups]

    def _validate_schedulers_tracked(self, members: Collection[Any]) -> None:
        tracked_ids = {id(scheduler) for member in members for scheduler in find_schedulers(member)}
        if not self._find_untracked_scheduler_names(tracked_ids):
            return
        gc.collect()  # a discarded scheduler in a reference cycle is harmless
        names = self._find_untracked_scheduler_names(tracked_ids)
        if names:
            raise SurgeryError(
                f"The {type(self.optimizer).__name__} has a scheduler ({', '.join(names)}) that is not in also=[...]. "
                "A restore would reset the learning rate without the schedule, and the rate would diverge.",
                "Create the scheduler before the SnapshotManager, and pass also=[scheduler]. "
                "restore() then resets the schedule, and restore(skip=scheduler) lets it continue.",
                "If the scheduler is no longer in use, delete it first: del scheduler.",
            )

    def _find_untracked_scheduler_names(self, tracked_ids: Collection[int]) -> list[str]:
        scheduler_types = set(_walk_subclasses(LRScheduler))
        schedulers = [value for value in gc.get_objects() if type(value) in scheduler_types]
        untracked = (scheduler for scheduler in schedulers if id(scheduler) not in tracked_ids)
        return sorted(
            {type(scheduler).__name__ for scheduler in untracked if is_scheduler_of(scheduler, self.optimizer)}
        )


def _walk_subclasses(base: type[object]) -> Iterator[type]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _walk_subclasses(subclass)


def plan_learning_rate_retention(optimizer: Optimizer) -> Callable[[], None]:
    """Return a function that resets the scheduled entries of `optimizer`'s groups to their current values."""
    entries_by_layer = [
        (layer, list(map(_copy_group_entries, layer.param_groups))) for layer in flatten_optimizer(optimizer)
    ]

    def restore_rates() -> None:
        for layer, group_entries in entries_by_layer:
            writer = GroupWriter(layer.param_groups)
            for group, entries in zip(layer.param_groups, group_entries, strict=True):
                writer.set_entries(group, _select_scheduled_entries(entries))

    return restore_rates


def _select_scheduled_entries(entries: dict[str, Any]) -> dict[str, Any]:
    """Return the `entries` that torch's schedulers set. `OneCycleLR` and `CyclicLR` also schedule the momentum."""
    keys = _RATE_KEYS + _MOMENTUM_KEYS if "base_momentum" in entries else _RATE_KEYS
    return {key: entries[key] for key in keys if key in entries}


def _copy_group_entries(group: dict[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({key: value for key, value in group.items() if key != "params"})
