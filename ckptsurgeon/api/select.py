"""`select`: a model's own tensors by selector."""

from collections.abc import Mapping

import torch
from torch import nn

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.model.structure.selectors import ModelNames
from ckptsurgeon.model.structure.view import ModelView, combine_modules
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.selectors import MatchKind, Selector, includes_role


def select(
    model: nn.Module | Mapping[str, nn.Module], only: Selector | None = None, *, exclude: Selector | None = None
) -> dict[str, torch.Tensor]:
    """Find a model's own tensors by selector, to freeze them or to build optimizer groups.

    Modules and wildcards select parameters only, so that the result can be passed to an optimizer. A buffer is returned
    if the selector names it or includes `"is:buffer"`. A tied tensor is returned once, under its first selected name.

    Args:
        model: The model, or a dict of modules whose keys become prefixes.
        only: A selector for the tensors to return. By default, all parameters.
        exclude: A selector for names to exclude. Excluding one name of a tied tensor excludes the tensor.

    Returns:
        A dict of name to tensor, in the model's order. The tensors are not copies.

    Raises:
        SurgeryError: A selector matches nothing, or the selection contains no parameter.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
        >>> list(cs.select(model, model[1:], exclude="*.bias"))
        ['1.weight', '2.weight']
        >>> for parameter in cs.select(model, "0").values():
        ...     _ = parameter.requires_grad_(False)
    """
    view = ModelView(combine_modules(model))
    tensors = view.get_registered_tensors()
    selection = ModelNames(view, tensors).select_names(only, exclude)
    includes_buffers = includes_role(only, "is:buffer")
    seen_ids = {id(tensors[name]) for name in selection.excluded}
    selected: dict[str, torch.Tensor] = {}
    for name, match_kind in selection.selected.items():
        tensor = tensors[name]
        is_requested = isinstance(tensor, nn.Parameter) or includes_buffers or match_kind is MatchKind.NAMED
        if is_requested and id(tensor) not in seen_ids:
            seen_ids.add(id(tensor))
            selected[name] = tensor
    if not selected:
        raise SurgeryError(
            "The selection contains only buffers or tensors tied to excluded ones: "
            f"{format_name_list(selection.selected)}.",
            'To select buffers, name them or pass only="is:buffer".',
        )
    return selected
