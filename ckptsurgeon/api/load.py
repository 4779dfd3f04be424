"""`load`: copy a checkpoint's tensors into a live model."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ckptsurgeon.api.live_commit import commit_update
from ckptsurgeon.api.sources import Source, as_index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.value_transfer.options import LoadOptions, OnMismatch, OnMissing, RenameRules
from ckptsurgeon.edits.value_transfer.planning import plan_transfer
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.init.uncomputed_buffers import plan_buffer_writes
from ckptsurgeon.model.forward_passes import ExampleInputs
from ckptsurgeon.model.integrations.model_tokenizer import build_row_aligner
from ckptsurgeon.model.integrations.saved_adapters import narrow_selection_to_adapter
from ckptsurgeon.model.optimizers.wrappers import Optimizers, to_optimizer_list
from ckptsurgeon.model.ranks import Ranks
from ckptsurgeon.model.structure.patch_grids import find_source_grids
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.model.writes.commit import verify_all_sources
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.model.writes.update import ModelUpdate
from ckptsurgeon.names.selectors import Selector
lazy from ckptsurgeon.api import checkpoint
lazy from ckptsurgeon.api.activation_matching import VerifiedConversion


def load(
    model: nn.Module,
    source: Source,
    *,
    only: Selector | None = None,
    exclude: Selector | None = None,
    rename: RenameRules | None = None,
    example_inputs: ExampleInputs | None = None,
    on_missing: OnMissing = "error",
    on_mismatch: OnMismatch = "error",
    tokenizer: Any = None,
    strength: float = 1.0,
    rows: Any = None,
    dim: int = 0,
    optimizer: Optimizers = None,
    dry_run: bool = False,
) -> Report:
    """Copy values from a checkpoint into a model's existing tensors.

    Every selected tensor must have a source value of the same shape, or nothing is written. Names are matched across a
    changed prefix, wrappers such as DDP, known aliases and transformers' conversions, but never by position or by shape
    alone.

    Args:
        model: The model to write into. Its parameters are updated in place, and retain their device and dtype.
            Parameters on the meta device are allocated.
        source: The checkpoint to copy from: a path, a remote address, a dict, a model or a `Checkpoint`.
        only: A selector for the model's tensors to fill: a name or a pattern, a module class, a submodule, or a list of
            these. By default, all.
        exclude: A selector for names to exclude.
        rename: Rules of old to new name, applied to the source's names first. `"auto"` uses the rules that `match`
            infers from names and shapes, and is an error if a pairing is in doubt.
        example_inputs: Arguments that both models accept, as a tuple or as a dict of keywords, if `source` is another
            implementation of the same network. Tensors are then matched by activations instead of names: they are
            renamed, transposed, fused, split and reordered as needed, and the outputs must agree.
        on_missing: For a selected tensor that the source lacks: `"error"`, or `"skip"` to keep its values. A dict of
            selector to policy sets the policy by name.
        on_mismatch: For a tensor whose shape differs: `"error"`; `"skip"`; `"overlap"` to copy the common leading
            block; `"interpolate"` to resize a position embedding or a patch kernel; `"channels"` to adapt a
            convolution's input channels; `"transpose"` for a matrix; `"inflate"` to make a 2-D convolution 3-D; or a
            function that takes the source tensor and the current tensor, and returns the new value. A dict of selector
            to policy sets the policy by name.
        tokenizer: The tokenizer that is used with `model`. If `source` has a tokenizer too, each token's row is copied
            to that token's id, and a token that `source` lacks keeps its row. By default, the tokenizer in the
            directory that `from_pretrained` loaded the model from.
        strength: From 0 to 1: the result is `(1 - strength) * current + strength * new`. Below 1, the optimizer
            state is unchanged.
        rows: Indices or a mask: only those slices of each selected tensor change, and only their optimizer state.
        dim: The dimension that `rows` indexes. A tensor that lacks it is skipped.
        optimizer: An optimizer, or a list of them. The optimizer state and the gradients of the replaced weights are
            cleared, and their master weights are updated.
        dry_run: Run every check and return the report, but change nothing. It reads a torch file, to verify its CRCs.

    Returns:
        A `Report` of the written and skipped tensors, and of the source's unused tensors.

    Raises:
        SurgeryError: The source cannot be opened, a selected tensor has no value of its shape, or the source has
            two matching sets of names, such as raw and EMA weights. With `example_inputs`, the two models compute
            different functions. The model is then unchanged, unless the error says otherwise.

    Example:
        >>> torch.save(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1000)).state_dict(), "pretrained.pth")
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 10))
        >>> report = cs.load(model, "pretrained.pth", exclude="1")
        >>> report.written, report.unused
        (['0.weight', '0.bias'], ['1.weight', '1.bias'])
    """
    if example_inputs is not None and (rename or on_mismatch != "error"):
        raise SurgeryError(
            "rename and on_mismatch cannot be used with example_inputs, which infers the names and the layouts.",
            "To adapt shapes, load into a model with the source's shapes first, and then from that model.",
        )
    view = ModelView(model)
    ranks = Ranks(view)
    partial_update = ranks.validate_partial_update(strength, rows, dim)
    with ExitStack() as undo:
        with ranks.propagate_failures():
            optimizers = to_optimizer_list(optimizer)
            index = as_index(source)
            destination = ModelDestination.build_for_load(view)
            update = ModelUpdate(destination, partial_update, optimizers)
            selection = destination.select_names_for_load(only, exclude)
            conversion = None
            if example_inputs is not None:
                opened = source if isinstance(source, checkpoint.Checkpoint) else checkpoint.open(source)
                conversion = VerifiedConversion.from_models(opened, model, example_inputs, selection.selected)
                selection = conversion.narrow_selection(destination, selection, on_missing)
                index = conversion.index
            transferred = plan_transfer(
                index,
                destination,
                selection,
                LoadOptions(rename, on_missing, on_mismatch, partial(find_source_grids, source)),
                swap_prefix=conversion is None,
                narrow=partial(narrow_selection_to_adapter, view, is_selected=only is not None),
                custom_load=partial(update.add_transfer, undo),
                align_rows=build_row_aligner(destination, index, tokenizer),
            )
            buffer_writes = plan_buffer_writes(view, transferred.report, selection.excluded)
            if dry_run:
                verify_all_sources(destination, transferred.values)
            update.plan_writes(transferred.values, transferred.report, additional_writes=buffer_writes)
        report = conversion.complete_report(transferred.report) if conversion else transferred.report
        return commit_update(update, replace(report, title=f"load {index.label}", dry_run=dry_run), undo)
