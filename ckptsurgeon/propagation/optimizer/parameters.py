"""Lists a checkpoint's tensors as the parameters of its model, in the order of `model.parameters()`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ckptsurgeon.contents.components import get_component_index, list_components
from ckptsurgeon.contents.config.architecture import try_build_architecture
from ckptsurgeon.contents.container_lookup import find_container_prefix
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.roles import Role
from ckptsurgeon.names.segments import is_number
from ckptsurgeon.tensors.lazy import Shape


class Parameter(NamedTuple):
    name: str  # its name in the model, preceded by the model's prefix in the checkpoint
    shape: Shape
    stored_names: tuple[str, ...]  # several for a tie, or for tensors that are fused on loading
    container: str  # the prefix of its state_dict
    conversion_index: int | None = None  # if it is converted on loading, its index among the conversion's results


class ParameterList(NamedTuple):
    items: Sequence[Parameter]
    order_source: Literal["the file", "the config"] | None  # None if the model's order is unknown
    has_layers_in_order: bool = True  # false if the file shows that numbered modules are not contiguous and ascending


def list_stored_parameters(index: Index) -> ParameterList:
    """List the weights in the model's order, if the file preserves it. safetensors and DCP sort their names."""
    roles = index.roles
    names_by_tie = defaultdict(list)
    for name, entry in index.tensors.items():
        if (
            entry.data.dtype.is_inexact
            and roles[name] in (Role.WEIGHT, Role.LORA_FACTOR)
            and name not in roles.quantized
        ):
            names_by_tie[entry.tie or name].append(name)
    parameters = [
        Parameter(names[0], index.tensors[names[0]].data.shape, tuple(names), find_container_prefix(index, names[0]))
        for names in names_by_tie.values()
    ]
    if not index.original.has_saved_order:
        return ParameterList(sort_parameters_by_module(parameters), None)
    return ParameterList(parameters, "the file")


def list_config_parameters(index: Index) -> ParameterList | None:
    """List the parameters of the models that the configs describe. Returns None if a model cannot be built."""
    parameters = []
    for component in list_components(index):
        prefix = component.prefix
        model = get_component_index(index, prefix)
        architecture = try_build_architecture(model)
        if architecture is None:
            return None
        stored_names: dict[str, list[str]] = defaultdict(list)
        conversion_indices = {}
        for loading in architecture.plan_loading(model.shapes):
            for result_index, name in enumerate(loading.infer_result_shapes(model.shapes)):
                stored_names[architecture.ties.get_first_name(name)] += (
                    prefix + stored_name for stored_name in loading.source_names
                )
                conversion_indices[name] = result_index if loading.has_converter else None
        for name in architecture.parameters:
            shape = architecture.shapes[name]
            parameters.append(
                Parameter(prefix + name, shape, tuple(stored_names[name]), prefix, conversion_indices.get(name))
            )
    return ParameterList(parameters, "the config")


def sort_parameters_in_model_order(
    inputs: Sequence[Parameter], outputs: Sequence[Parameter], index: Index
) -> list[Parameter]:
    """Sort `outputs`, the parameters after the edits, as their model would list them.

    A name that occurs in `inputs` retains its rank, so two weights that swap names also swap ranks. The weights of a
    module are contiguous, and numbered modules are sorted by number.
    """
    input_ranks = {parameter.name: rank for rank, parameter in enumerate(inputs)}
    if input_ranks.keys() == {parameter.name for parameter in outputs}:
        return sorted(outputs, key=lambda parameter: input_ranks[parameter.name])

    ranks = {}
    for parameter in outputs:
        input_name = _undo_renumbering(parameter.name, index.lineages[parameter.name].original_names)
        if input_name in input_ranks:
            ranks[parameter.name] = input_ranks[input_name]
    # A model whose inputs are not sorted by module has an order of its own, which must not be disturbed.
    normalize_order = sort_parameters_by_module if sort_parameters_by_module(inputs) == list(inputs) else list
    ranked = [parameter for parameter in outputs if parameter.name in ranks]
    ranked.sort(key=lambda parameter: ranks[parameter.name])
    remaining = iter(normalize_order(ranked))
    merged = [next(remaining) if parameter.name in ranks else parameter for parameter in normalize_order(outputs)]
    return normalize_order(merged)


def _undo_renumbering(name: str, original_names: Sequence[str]) -> str:
    """Return `name` with the layer numbers of `original_names[0]`, if both have the same count of numbers."""
    if not original_names:
        return name
    segments = name.split(".")
    numbers = [segment for segment in original_names[0].split(".") if is_number(segment)]
    if len(numbers) != sum(map(is_number, segments)):
        return name
    return ".".join(numbers.pop(0) if is_number(segment) else segment for segment in segments)


def sort_parameters_by_module(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Make the parameters of each module contiguous, and sort numbered modules by number."""
    # The order of first occurrence of each (parent path, child). All numbered children share the child name "".
    child_ranks: dict[tuple[str, str], int] = {}

    def get_sort_key(parameter: Parameter) -> list[tuple[int, int]]:
        path = ""
        sort_key = []
        for segment in parameter.name.split("."):
            number = int(segment) if is_number(segment) else -1
            child = segment if number < 0 else ""
            sort_key.append((child_ranks.setdefault((path, child), len(child_ranks)), number))
            path += segment + "."
        return sort_key

    return sorted(parameters, key=get_sort_key)
