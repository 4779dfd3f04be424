"""Choosing how an extracted adapter stores each changed tensor: as a LoRA, in a copy of its module, or by itself."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ckptsurgeon.edits.lora.fine_tune import FineTunePair
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries import peft_api, transformers_api
from ckptsurgeon.libraries.peft_layers import LayerKind, find_layer_kinds, is_copyable_module
from ckptsurgeon.names.conventions import is_token_embedding
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.segments import is_number, iter_prefixes
from ckptsurgeon.tensors.lazy import LazyTensor


@dataclass
class LayerPlan:
    """The content of an adapter, by the model's names."""

    kinds: dict[str, LayerKind]  # the weights that get a LoRA, in the order of the model's parameters
    full_tensors: dict[str, LazyTensor]
    copied_modules: list[str]  # peft's `modules_to_save`, whose tensors are all in `full_tensors`
    overwritten_names: list[str]  # the other `full_tensors`, which peft loads into the base model itself
    modules: Collection[str]  # all modules of the model
    has_tied_head: bool  # whether peft can tie its copies of the token embedding and the head


def get_owner_module(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]


def plan_layers(pair: FineTunePair, changed_names: Sequence[str]) -> LayerPlan:
    """Plan an adapter that reproduces the tensors `changed_names` of the fine-tune."""
    if pair.architecture is None:
        possible_kinds = _infer_layer_kinds(pair.tuned)
        modules, copyable_modules = _infer_modules(pair.tuned)
        for name in _find_possibly_tied_embeddings(pair.tuned):  # only overwriting it would reach an omitted head
            possible_kinds.pop(name, None)
            copyable_modules.discard(get_owner_module(name))
    else:
        possible_kinds = find_layer_kinds(pair.architecture.model)
        modules = dict(pair.architecture.model.named_modules(remove_duplicate=False))
        layers = modules.keys() & map(get_owner_module, pair.tuned)
        copyable_modules = {path for path in layers if path and is_copyable_module(modules[path])}
    stored_names = dict.fromkeys(alias for name in changed_names for alias in pair.ties.get_group(name))
    kinds = _select_layer_kinds(pair, possible_kinds, stored_names)

    copyable_modules -= peft_api.find_ambiguous_names(copyable_modules, modules)
    copyable_modules -= set(map(get_owner_module, kinds))
    full_names = [name for name in stored_names if name not in kinds]
    copies = _collect_module_copies(pair, copyable_modules.intersection(map(get_owner_module, full_names)))
    overwritten = {name: _get_values(pair, name) for name in full_names if get_owner_module(name) not in copies}
    _validate_no_overwritten_tie(pair, overwritten)
    full_tensors = overwritten | {name: _get_values(pair, name) for names in copies.values() for name in names}
    return LayerPlan(kinds, full_tensors, sorted(copies), list(overwritten), modules, _has_tied_head(pair, copies))


def _select_layer_kinds(
    pair: FineTunePair, possible_kinds: Mapping[str, LayerKind], names: Collection[str]
) -> dict[str, LayerKind]:
    """Return the kind of each of `names` that gets a LoRA, such that one config can declare all of them."""
    kinds = {name: kind for name, kind in possible_kinds.items() if name in names and _is_adaptable(pair, name)}
    if not set(kinds.values()) <= {LayerKind.TRANSPOSED_LINEAR, LayerKind.EMBEDDING}:
        # One config key, `fan_in_fan_out`, declares the orientation of all linear layers.
        kinds |= {name: LayerKind.PARAMETER for name, kind in kinds.items() if kind is LayerKind.TRANSPOSED_LINEAR}
    ambiguous_names = peft_api.find_ambiguous_names(kinds, pair.tuned)  # `target_parameters` accepts no regex
    return {name: kind for name, kind in kinds.items() if not (kind.is_target_parameter and name in ambiguous_names)}


def _find_possibly_tied_embeddings(tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Return the token embeddings for which `tensors` has no `lm_head` of the same shape."""
    head_shapes = {data.shape for name, data in tensors.items() if name.endswith("lm_head.weight")}
    return [name for name, data in tensors.items() if is_token_embedding(name) and data.shape not in head_shapes]


def _infer_layer_kinds(tensors: Mapping[str, LazyTensor]) -> dict[str, LayerKind]:
    """Return the kinds of weights that only their shapes describe.

    A matrix may belong to a linear layer, to an embedding or to a `Conv1D`. `target_parameters` is correct for each.
    """
    kinds = {}
    for name, data in tensors.items():
        if not name.endswith(".weight"):
            continue
        is_multihead_output = name.removesuffix("out_proj.weight") + "in_proj_weight" in tensors  # it is never called
        if len(data.shape) == 2 and not is_multihead_output:
            kinds[name] = LayerKind.PARAMETER
        elif len(data.shape) in (3, 4, 5) and data.shape[1] > 1:  # a depthwise convolution has one input per group
            kinds[name] = LayerKind.LINEAR
    return kinds


def _infer_modules(names: Collection[str]) -> tuple[dict[str, object], set[str]]:
    """Return the modules that the tensor `names` imply, and those of them that are single layers."""
    modules = dict.fromkeys(prefix[:-1] for name in names for prefix in iter_prefixes(name))
    parents = set(map(get_owner_module, modules))
    parameter_lists = {get_owner_module(name) for name in names if is_number(name.rpartition(".")[2])}
    return modules, modules.keys() - parents - parameter_lists


def _is_adaptable(pair: FineTunePair, name: str) -> bool:
    """Whether the weight `name` has a difference that a LoRA can store.

    A tied weight has none: each name needs its own LoRA, and peft merges all of them into the one tensor.
    """
    data = pair.tuned[name]
    has_base = name in pair.base and pair.base[name].shape == data.shape
    return has_base and name not in pair.ties and data.dtype.kind == "float"


def _get_values(pair: FineTunePair, name: str) -> LazyTensor:
    """Return the values that the tensor `name` has with the adapter loaded."""
    is_tuned = name in pair.tuned and (name in pair.selected or name not in pair.base)
    return pair.tuned[name] if is_tuned else pair.base[name]


def _collect_module_copies(pair: FineTunePair, modules: Collection[str]) -> dict[str, list[str]]:
    """Return the tensor names of each of `modules` that has values for all of them, as peft requires of a copy."""
    names_by_module = defaultdict(list)
    for name in pair.tuned if pair.architecture is None else pair.architecture.shapes:
        names_by_module[get_owner_module(name)].append(name)
    return {
        module: names
        for module, names in names_by_module.items()
        if module in modules and all(name in pair.tuned or name in pair.base for name in names)
    }


def _validate_no_overwritten_tie(pair: FineTunePair, overwritten: Mapping[str, LazyTensor]) -> None:
    """Raise if the adapter would load different values into one tensor of the base."""
    if pair.architecture is None:  # without a model, each name of a tie has its own lazy tensor
        return
    for group in pair.ties.groups:
        if len({overwritten[name] for name in group if name in overwritten}) > 1:
            raise SurgeryError(
                f"{format_name_list(group)} are tied in {pair.base_file.label} but not in {pair.tuned_file.label}, "
                "and peft cannot untie them."
            )


def _has_tied_head(pair: FineTunePair, copies: Mapping[str, Sequence[str]]) -> bool:
    """Whether the only tie is a copied `lm_head` without a bias, which peft's `ensure_weight_tying` assumes."""
    if pair.architecture is None or len(pair.ties) != 2 or copies.get("lm_head") != ["lm_head.weight"]:
        return False
    model = pair.architecture.model
    tied_modules = {model.get_submodule(get_owner_module(name)) for name in pair.ties}
    token_modules = {transformers_api.get_token_embedding(model), transformers_api.get_token_head(model)}
    return tied_modules == token_modules and len({_get_values(pair, name) for name in pair.ties}) == 1
