"""Finding the tensor of the base that each part of a peft adapter changes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.edits.lora.adapter import Adapter, LoraLayer
from ckptsurgeon.libraries import peft_api
from ckptsurgeon.names.matching import NameMatching, match_names
from ckptsurgeon.numerics.casting import build_constant_tensor
from ckptsurgeon.tensors.dtypes import FLOAT32
from ckptsurgeon.tensors.lazy import Shape

_WEIGHT_NAMES = ("weight", "in_proj_weight")  # the second is `MultiheadAttention`'s


@dataclass
class MergeTargets:
    index: Index  # the base model, under the names that the other fields use
    weights: dict[str, str]  # each layer's module -> the name of its weight
    full_tensors: dict[str, str]  # adapter name -> base name; `index` lacks new tensors, such as a head
    missing: list[str]  # the modules whose weight was not found
    notes: list[str]
    is_direct_match: bool = True  # all names were found, with at most a prefix added or removed


def find_adapter_targets(index: Index, adapter: Adapter, *, is_ordered: bool) -> MergeTargets:
    """Find the targets of `adapter`. `is_ordered` means that `index` lists parameters in the model's order."""
    parameter_leaves = [name.rpartition(".")[2] for name in adapter.config.get("target_parameters") or ()]
    leaves = list(dict.fromkeys([*_WEIGHT_NAMES, *parameter_leaves]))
    matching = _match_adapter_names(index, adapter, leaves)
    base_names = {name: _swap_prefix(name, matching) for name in adapter.full_tensors} | matching.sources
    weights = _map_modules_to_base_weights(index, adapter, base_names, leaves, is_ordered)
    missing = [layer.base_module for layer in adapter.layers if layer.module not in weights]
    full_tensors = {name: base_names[name] for name in adapter.full_tensors}
    is_prefix_replaced = all(matching.swap)
    has_all_tensors = all(name in index.tensors for name in full_tensors.values())
    is_direct_match = not missing and not is_prefix_replaced and has_all_tensors
    return MergeTargets(index, weights, full_tensors, missing, matching.notes, is_direct_match)


def _match_adapter_names(index: Index, adapter: Adapter, leaves: Collection[str]) -> NameMatching:
    """Match `index` to the adapter's full tensors, and to each of `leaves` under each adapted module."""
    weight_names = [f"{layer.base_module}.{leaf}" for layer in adapter.layers for leaf in leaves]
    placeholder = TensorEntry(build_constant_tensor(0, FLOAT32, (), ""))  # only the names are matched
    candidates = Index(dict.fromkeys([*weight_names, *adapter.full_tensors], placeholder), adapter.label)
    return match_names(index, candidates.as_destination(), candidates.entries, {}, offers_rename=False)


def _swap_prefix(adapter_name: str, matching: NameMatching) -> str:
    """Return the name that the unmatched tensor `adapter_name` would have in the base."""
    base_prefix, adapter_prefix = matching.swap
    if adapter_prefix and adapter_name.startswith(adapter_prefix):
        return base_prefix + adapter_name.removeprefix(adapter_prefix)
    return adapter_name


def _map_modules_to_base_weights(
    index: Index, adapter: Adapter, base_names: Mapping[str, str], leaves: Collection[str], is_ordered: bool
) -> dict[str, str]:
    """Map each layer's module to its weight in `index`. A layer whose weight is absent or ambiguous is omitted."""
    indices = {name: tensor_index for tensor_index, name in enumerate(index.tensors)}
    layer_counts = Counter(layer.base_module for layer in adapter.layers)
    weights = {}
    for layer in adapter.layers:
        names = [f"{layer.base_module}.{leaf}" for leaf in leaves]
        candidates = _find_base_weight_names(adapter, [name for name in names if name in base_names], base_names)
        if len(candidates) > 1:
            can_use_order = is_ordered and layer_counts[layer.base_module] == len(candidates)
            candidates = _disambiguate_parameters(index, layer, candidates, indices if can_use_order else None)
        if candidates:
            weights[layer.module] = candidates[0]
    return weights


def _find_base_weight_names(adapter: Adapter, names: Sequence[str], base_names: Mapping[str, str]) -> list[str]:
    """Return the base names of the `target_parameters` in one module's `names`, or else of its ordinary weight."""
    parameters = [base_names[name] for name in names if peft_api.is_target_parameter(adapter.config, name)]
    return parameters or [base_names[name] for name in names if name.endswith(_WEIGHT_NAMES)][:1]


def _disambiguate_parameters(
    index: Index, layer: LoraLayer, candidates: Sequence[str], indices: Mapping[str, int] | None
) -> list[str]:
    """Choose at most one of a module's target parameters: by shape, or else by the order `indices`, if given."""
    compatible = [name for name in candidates if _is_compatible_weight_shape(layer, index.tensors[name].data.shape)]
    if len(compatible) == 1:
        return compatible
    if indices is None:
        return []
    # peft wraps the module once for each parameter, so the first parameter's factors are nested deepest.
    depth = layer.module.removeprefix(layer.base_module).count(".base_layer")
    return sorted(candidates, key=indices.__getitem__, reverse=True)[depth : depth + 1]


def _is_compatible_weight_shape(layer: LoraLayer, shape: Shape) -> bool:
    """Return whether the last two dimensions of `shape` are the layer's inputs and outputs, in either order."""
    a, b = layer.get_factors()
    return sorted(shape[-2:]) == sorted((a.shape[1], b.shape[0]))
