"""Makes a checkpoint runnable for `diff(example_inputs=)`, by loading it into a copy of the other source's model."""

import copy
from collections.abc import Collection

import torch
from torch import nn

from ckptsurgeon.api.load import load
from ckptsurgeon.api.sources import Source, as_index
from ckptsurgeon.contents.roles import TRAINING_ROLES, Role
from ckptsurgeon.devices.torch_bridge import to_torch_dtype
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.tensors.dtypes import DType

_BUILD_MODEL_ADVICE = "Build the model that it was saved from, load it into that, and pass both models to diff."


def as_runnable_models(a: Source, b: Source) -> tuple[nn.Module, nn.Module]:
    """Return `a` and `b` as modules. At least one of them must be a module already."""
    if isinstance(a, nn.Module):
        return a, b if isinstance(b, nn.Module) else _load_into_copy(a, b)
    if isinstance(b, nn.Module):
        return _load_into_copy(b, a), b
    raise SurgeryError(
        "example_inputs requires a or b to be a torch.nn.Module, but both are checkpoints, which contain no code.",
        "Load one of them into its model, and pass that model.",
    )


def _load_into_copy(model: nn.Module, source: Source) -> nn.Module:
    """Return a copy of `model` with the weights of `source`. Raises if the copy would hide a difference."""
    index = as_index(source)
    summary = f"example_inputs requires running {index.label} in a copy of the other model"
    try:
        model_copy = _copy_model(model)
        report = load(model_copy, source)
    except (SurgeryError, TypeError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise SurgeryError(f"{summary}, which failed: {cause}", _BUILD_MODEL_ADVICE) from error

    training_state = index.roles.find_names(*TRAINING_ROLES)
    unused_names = [name for name in report.unused if name not in training_state]
    if unused_names:
        raise SurgeryError(f"{summary}, which lacks {format_name_list(unused_names)}.", _BUILD_MODEL_ADVICE)
    model_dtypes = {parameter.dtype for parameter in model.parameters()}
    source_dtypes = {entry.data.dtype for name, entry in index.tensors.items() if index.roles[name] is Role.WEIGHT}
    narrowed_dtypes = [
        dtype for dtype in source_dtypes if dtype.kind == "float" and not _can_represent(model_dtypes, dtype)
    ]
    if narrowed_dtypes:
        raise SurgeryError(f"{summary}, which would round its {narrowed_dtypes[0]} weights.", _BUILD_MODEL_ADVICE)
    for name in report.skipped:
        if name.endswith("_mask"):  # the checkpoint is not pruned
            ModelView(model_copy).tensors[name].fill_(1)
    return model_copy


def _copy_model(model: nn.Module) -> nn.Module:
    # Pruning and weight norm store a computed tensor in an attribute, which `deepcopy` rejects.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed_tensors = [value for value in attributes if isinstance(value, torch.Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed_tensors})


def _can_represent(model_dtypes: Collection[torch.dtype], dtype: DType) -> bool:
    return any(
        model_dtype == to_torch_dtype(dtype)
        or (model_dtype.is_floating_point and model_dtype.itemsize > dtype.itemsize)
        for model_dtype in model_dtypes
    )
