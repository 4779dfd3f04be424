"""The methods of a `Checkpoint` that merge other checkpoints into it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from ckptsurgeon.api.argument_types import AverageMethodName, MergeMethodName
from ckptsurgeon.api.checkpoint_base import CheckpointBase
from ckptsurgeon.api.command_declaration import HelpSection, edit_command
lazy from ckptsurgeon.api.runs.averaging import weigh_inputs
lazy from ckptsurgeon.api.runs.sources import RunSources
lazy from ckptsurgeon.api.sources import Source, as_watched_index
lazy from ckptsurgeon.edits.merging.merge import average_checkpoints, merge_checkpoint_pair
lazy from ckptsurgeon.names.selectors import Selector


class MergeEdits(CheckpointBase):
    @edit_command(HelpSection.VALUES)
    def merge(
        self,
        other: Source,
        *,
        method: MergeMethodName = "linear",
        weight: float = 0.5,
        base: Source | None = None,
        only: Selector | None = None,
        exclude: Selector | None = None,
    ) -> Self:
        """Blend the weights of two checkpoints.

        By default, the result is `current + weight * (other - base)`, computed in at least float32, where current is
        the edited checkpoint. Optimizer state, integer tensors and non-tensor values are unchanged. For LoRA adapters,
        the method `"linear"` concatenates the factors, which gives the exact sum at a higher rank. Saving fails if the
        configs, the token ids or the tensor names show that the inputs are different models.

        Args:
            other: The checkpoint to blend in, as a path or a remote address. In Python, it may also be a dict, a
                model or a `Checkpoint`.
            method: `"linear"`, or `"slerp"`, which rotates each tensor toward the tensor in `other` by `weight` times
                the angle between them, and accepts no `base`.
            weight: The fraction of the difference to add. It may be negative or above 1.
            base: The checkpoint that `other` was fine-tuned from. By default, the edited checkpoint.
            only: A selector for the tensors to blend. By default, all.
            exclude: A selector for names to leave unchanged.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: `other` or `base` lacks a selected tensor, or has it in another shape, or the options do
                not apply to the method.

        Example:
            >>> cs.open({"w": torch.zeros(2)}).merge({"w": torch.full((2,), 4.0)}, weight=0.25)["w"]
            tensor([1., 1.])

        Command line:
            ckptsurgeon merge tuned.safetensors --weight 0.3 base.safetensors -o mix.safetensors
        """
        selection = self._index.names.select_names(only, exclude)
        base_index = None if base is None else as_watched_index(base)
        return type(self)(
            merge_checkpoint_pair(self._index, as_watched_index(other), selection, method, weight, base_index)
        )

    @edit_command(HelpSection.VALUES)
    def average(
        self,
        *others: RunSources,
        method: AverageMethodName = "mean",
        weights: Sequence[float] | None = None,
        base: Source | None = None,
        density: float | None = None,
        seed: int | None = None,
        last: int | None = None,
        ema: float | None = None,
        only: Selector | None = None,
        exclude: Selector | None = None,
    ) -> Self:
        """Average checkpoints, or add their task vectors to a base.

        Optimizer state, integer tensors and non-tensor values are copied from the first checkpoint. For LoRA adapters,
        the method `"mean"` concatenates the factors, which gives the exact mean at a higher rank. Saving fails if the
        configs, the token ids or the tensor names show that the inputs are different models.

        The other methods treat all checkpoints as fine-tunes of `base`, and add their task vectors (fine-tune
        minus base) to it. Buffers, such as a running variance, are set to the mean of the fine-tunes.

        With `last` or `ema`, the inputs are a run: a snapshot store, a run's directory, or several checkpoints, which
        are sorted by their steps. The command copies everything that is not averaged from the newest one. In Python,
        that comes from the edited checkpoint, whose weights count only if it is part of the run.

        As a step in a recipe, `average` takes the other files as its arguments.

        Args:
            *others: The other checkpoints, in any form that `open` accepts. `"mean"` requires at least one. In Python,
                with `last` or `ema`, it may be one `SnapshotManager`, store or run's directory.
            method: `"mean"`; `"task-arithmetic"`, which sums the task vectors; `"ties"`, which keeps the largest
                elements of each and averages those that agree in sign; `"dare"`, which keeps random elements and
                rescales them; or `"dare-ties"`, which then adds only those that agree in sign.
            weights: One weight for each checkpoint, starting with the first. By default, all are 1. The method `"mean"`
                normalises them to a sum of 1. The methods `"mean"` and `"ties"` reject negative weights.
            base: The checkpoint that the inputs were fine-tuned from. All methods except `"mean"` require it.
            density: The fraction of each task vector that `"ties"`, `"dare"` and `"dare-ties"` keep. It must be above 0
                and at most 1.
            seed: The seed for `"dare"` and `"dare-ties"`. By default, one is sampled and shown in the report.
            last: Average only this many of the run's newest checkpoints.
            ema: The decay of an exponential moving average, which starts at the oldest checkpoint and is updated once
                with each later one. It must be above 0 and below 1.
            only: A selector for the tensors to average. By default, all.
            exclude: A selector for names to leave unchanged.

        Returns:
            The edited checkpoint.

        Raises:
            SurgeryError: Another checkpoint or the base lacks a selected tensor or has it in another shape, or the
                weights or options do not apply to the method.

        Example:
            >>> first, second, third = ({"w": torch.full((2,), value)} for value in (1.0, 2.0, 6.0))
            >>> cs.open(first).average(second, third)["w"]
            tensor([3., 3.])
            >>> cs.open(second).average(third, method="task-arithmetic", base=first)["w"]
            tensor([7., 7.])

        Command line:
            ckptsurgeon average epoch-8.pth epoch-9.pth epoch-10.pth -o mean.pth
            ckptsurgeon average run/ --last 5 -o mean.safetensors
            ckptsurgeon average math/ code/ --method ties --base base/ --density 0.2 -o both/
        """
        selection = self._index.names.select_names(only, exclude)
        base_index = None if base is None else as_watched_index(base)
        other_indexes, weights = weigh_inputs(self, others, method, weights, last, ema)
        return type(self)(
            average_checkpoints(self._index, other_indexes, selection, method, weights, base_index, density, seed)
        )
