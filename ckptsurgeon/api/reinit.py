"""`reinit`: reinitialise a live model's tensors."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import nn

from ckptsurgeon.api.live_commit import commit_update
from ckptsurgeon.contents.report import Report
from ckptsurgeon.init.device_sampling import sample_on_devices
from ckptsurgeon.init.reinit import compute_initial_values
from ckptsurgeon.init.seeds import Seed
from ckptsurgeon.init.targets.live_model import FactoryModelTarget, LiveModelTarget
from ckptsurgeon.model.optimizers.wrappers import Optimizers, to_optimizer_list
from ckptsurgeon.model.random_generators import sample_with_undo
from ckptsurgeon.model.ranks import Ranks
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.model.writes.update import ModelUpdate
from ckptsurgeon.names.selectors import Selector


def reinit(
    model: nn.Module,
    only: Selector | None = None,
    *,
    exclude: Selector | None = None,
    init: Any = None,
    factory: Callable[[], nn.Module] | None = None,
    seed: int | None = None,
    strength: float = 1.0,
    rows: Any = None,
    dim: int = 0,
    optimizer: Optimizers = None,
    dry_run: bool = False,
) -> Report:
    """Reinitialise a model's selected tensors.

    By default, the tensors are initialised as by the model's constructor. If that cannot be reproduced from `model`
    alone, `factory` is required. Only the selected tensors change, even if the init code writes to other tensors.

    Args:
        model: The model to write into. Its parameters are updated in place.
        only: A selector for the tensors to reinitialise: a name or a pattern, a module class, a submodule, or a list of
            these. By default, all, or all that the rules in `init` match.
        exclude: A selector for names to exclude.
        init: A scheme, such as `"normal(std=0.02)"`, a number or a tensor; a dict of selector to scheme, where the
            first match applies; a function of one module, as for `Module.apply`; a method of the model;
            `"reset_parameters"` for the modules' own reset and init methods, ignoring the rest of the constructor; or
            None for the constructor's values.
        factory: A function without arguments that builds the model. It is called on the CPU under `seed`, and the
            selected tensors are copied from that model, unless a rule in `init` specifies other values.
        seed: Makes each tensor's values depend only on this seed and its name. By default, the seed is sampled from
            torch's global generator.
        strength: From 0 to 1: the result is `(1 - strength) * current + strength * new`. Below 1, the optimizer
            state is unchanged.
        rows: Indices or a mask: only those slices of each selected tensor change, and only their optimizer state.
        dim: The dimension that `rows` indexes. A tensor that lacks it is skipped.
        optimizer: An optimizer, or a list of them. The optimizer state and the gradients of the replaced weights are
            cleared, and their master weights are updated.
        dry_run: Run every check and return the report, but change nothing.

    Returns:
        A `Report` of the written and skipped tensors, and of the init methods that ran.

    Raises:
        SurgeryError: The scheme is not valid, the constructor's values require `factory`, the model from `factory` does
            not match, a tie is only partly selected, or the init code fails. The model is then unchanged.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
        >>> cs.reinit(model, "-1", seed=0).written  # the last layer, as its constructor does it
        ['1.weight', '1.bias']
        >>> cs.reinit(model, "0", factory=lambda: nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))).written
        ['0.weight', '0.bias']
        >>> _ = cs.reinit(model, init={"1.weight": "normal(std=0.01)", "1.bias": 0})
        >>> model[1].bias.tolist()
        [0.0, 0.0]
    """
    view = ModelView(model)
    ranks = Ranks(view)
    partial_update = ranks.validate_partial_update(strength, rows, dim)
    with ExitStack() as undo:
        with ranks.propagate_failures():
            optimizers = to_optimizer_list(optimizer)
            shared_seed = Seed(seed)
            # A dry run or an error must leave the global generator unchanged.
            local_seed = (
                shared_seed.get_value() if shared_seed.is_explicit else sample_with_undo(shared_seed.get_value, undo)
            )
        # All ranks use the seed of rank 0, so that the replicas are identical.
        shared_seed.resolved_value = ranks.gather(local_seed)[0]
        with ranks.propagate_failures():
            destination = ModelDestination.build_for_reinit(view)
            target = LiveModelTarget(destination) if factory is None else FactoryModelTarget(destination, factory)
            values, report = compute_initial_values(target, only, exclude, init, shared_seed)
            if seed is None and ranks.size == 1:  # ranks on different kinds of device would sample different values
                values = sample_on_devices(destination, values)
            update = ModelUpdate(destination, partial_update, optimizers)
            update.plan_writes(update.add_values(values, report), report, overlaps_may_differ=True)
        return commit_update(update, replace(report, title="reinit", dry_run=dry_run), undo)
