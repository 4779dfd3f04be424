"""`diff`: the public call over `views.comparison`."""

from dataclasses import replace

from ckptsurgeon.api.sources import Source, as_index, is_model
from ckptsurgeon.contents.index import Index
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.selectors import Names, Selection, Selector
from ckptsurgeon.views.comparison import compare_indexes
from ckptsurgeon.views.diff import Diff
from ckptsurgeon.views.pairing import pair_tensors_by_name
lazy from ckptsurgeon.api.model_copies import as_runnable_models
lazy from ckptsurgeon.model.forward_passes import ExampleInputs
lazy from ckptsurgeon.model.structure.selectors import ModelNames
lazy from ckptsurgeon.model.structure.view import ModelView
lazy from ckptsurgeon.model.writes.destination import ModelDestination
lazy from ckptsurgeon.views.output_comparison import compare_outputs


def diff(
    a: Source,
    b: Source,
    *,
    only: Selector | None = None,
    exclude: Selector | None = None,
    match: bool = False,
    example_inputs: ExampleInputs | None = None,
) -> Diff:
    """Compare two checkpoints or models, by name and bit for bit, and optionally by their outputs.

    Non-tensor values are compared too, as are the metadata of two safetensors sources and the configs of two
    directories. If `a` and `b` both have an `optimizer.pt`, its entries are compared under the prefix `optimizer`.

    Args:
        a: The old version: a path, a remote address, a dict, a model or a `Checkpoint`.
        b: The new version, in any of the same forms.
        only: A selector for the names to compare. By default, all.
        exclude: A selector for names to exclude.
        match: Pair the names as `load` does, across prefixes, aliases and transformers' conversions. Selectors and the
            result then have the names of `b`, or of `a` if only `a` is a model.
        example_inputs: A tuple of arguments, a dict of keywords or a tensor. Both models run on it in eval mode, and
            are left unchanged. The result's `outputs` tells how far their outputs differ, and from which submodule on.
            If one source is a checkpoint, it runs in a copy of the other.

    Returns:
        A `Diff`, which is true if anything differs.

    Raises:
        SurgeryError: A source cannot be opened or read, a selector matches nothing, `match` finds two ways to pair the
            names, or a forward pass fails.

    Example:
        >>> before = {"weight": torch.ones(2), "bias": torch.ones(2)}
        >>> difference = cs.diff(before, {**before, "bias": torch.zeros(2)})
        >>> difference.changed, difference.unchanged
        (['bias'], ['weight'])
    """

    def select_names(names: Names) -> Selection:
        for model in filter(is_model, (a, b)):  # with a model, selectors can name classes and submodules
            return ModelNames(ModelView(model), names.all).select_names(only, exclude)
        return names.select_names(only, exclude)

    old_index = as_index(a)
    new_index = as_index(b)
    outputs = None if example_inputs is None else compare_outputs(*as_runnable_models(a, b), example_inputs)
    if match and is_model(a) and not is_model(b):
        new_index, old_index = pair_tensors_by_name(new_index, old_index, _as_destination(a, old_index))
    elif match:
        old_index, new_index = pair_tensors_by_name(old_index, new_index, _as_destination(b, new_index))
    difference = compare_indexes(
        old_index, new_index, None if only is None and exclude is None else select_names, is_matched=match
    )
    return replace(difference, outputs=outputs)


def _as_destination(source: Source, index: Index) -> Destination:
    if not is_model(source):
        return index.as_destination()
    return ModelDestination.build_for_load(ModelView(source))
