"""Relates a model's input parameters (before the edits) to its output parameters (after them)."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from ckptsurgeon.contents.changes import ConvertedRearrangement, Lineage, TensorChange, ValueChange
from ckptsurgeon.contents.index import Index
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.layers import Layer, parse_layer, strip_layer_prefix
from ckptsurgeon.names.segments import is_number, iter_prefixes, with_ancestors
from ckptsurgeon.propagation.optimizer.errors import OptimizerPropagationError
from ckptsurgeon.propagation.optimizer.model_copies import find_model_copies
from ckptsurgeon.propagation.optimizer.parameters import Parameter, ParameterList


class ParameterChange(NamedTuple):
    """The effect of the edits on one input parameter."""

    derived_indices: Sequence[int]  # indices of the derived output parameters; empty if it was removed
    steps: tuple[TensorChange, ...]  # the edits of the first derived parameter
    is_recombined: bool  # it was split or concatenated
    is_moved: bool  # its order relative to another parameter has changed
    # The layer number and steps of each derived parameter, if their names differ from its name only in that number
    derived_layers: Sequence[tuple[int, tuple[TensorChange, ...]]] = ()

    @property
    def changes_count(self) -> bool:
        return len(self.derived_indices) != 1 or self.is_recombined

    @property
    def is_edited(self) -> bool:
        return self.changes_count or self.is_moved or bool(self.steps)

    def is_equivalent(self, other: ParameterChange) -> bool:
        """Whether swapping the optimizer states of this parameter and `other` produces the same result."""
        if self.derived_layers and self.derived_layers == other.derived_layers:
            return True
        if self.is_recombined or self.is_moved or other.is_recombined or other.is_moved:
            return False
        return len(self.derived_indices) == len(other.derived_indices) and self.steps == other.steps


@dataclass
class ParameterMapping:
    """Maps parameters across the edits. An input index refers to `inputs.items`, an output index to `outputs`."""

    index: Index
    inputs: ParameterList
    outputs: Sequence[Parameter]
    includes_blends: bool  # whether blended values affect the optimizer, as they do if it has weight copies
    retains_state: bool  # if false, an output parameter needs a source only to determine its group

    @cached_property
    def lineages(self) -> list[Lineage]:
        """The lineage of each output parameter. A duplicate in another model counts as inserted into that model."""
        lineages = [self._get_lineage(output) for output in self.outputs]
        if not any(lineage.is_new for lineage in lineages):
            return lineages
        output_containers = self._map_containers(lineages)

        def is_in_same_model(output_index: int, input_index: int) -> bool:
            containers = output_containers[self.inputs.items[input_index].container]
            is_in_container = not containers or self.outputs[output_index].container in containers
            return is_in_container and output_index not in self._new_copy_indices

        for output_index, output in enumerate(self.outputs):
            if lineages[output_index].is_new:
                sources = self._find_source_indices(output, lineages[output_index])
                if not all(is_in_same_model(output_index, input_index) for input_index in sources):
                    lineages[output_index] = Lineage(None)
        return lineages

    @cached_property
    def source_indices(self) -> list[list[int]]:
        """For each output parameter, the indices of the input parameters that it is derived from."""
        unstored_indices = {
            parameter.name: input_index
            for input_index, parameter in enumerate(self.inputs.items)
            if not parameter.stored_names
        }
        source_indices = []
        for output, lineage in zip(self.outputs, self.lineages, strict=True):
            sources = self._find_source_indices(output, lineage)
            if not sources and output.name in unstored_indices:
                sources = [unstored_indices[output.name]]
            source_indices.append(sources)
        return source_indices

    @cached_property
    def changes(self) -> list[ParameterChange]:
        """The change of each input parameter."""
        derived_by_input: list[list[int]] = [[] for _ in self.inputs.items]
        for output_index, sources in enumerate(self.source_indices):
            for input_index in sources:
                derived_by_input[input_index].append(output_index)
        moved_outputs = self._find_moved_output_parameters()
        is_order_unknown = self.inputs.order_source is None
        return [
            ParameterChange(
                derived_indices=derived,
                steps=self.lineages[derived[0]].steps if derived else (),
                is_recombined=len(derived) > 1 or any(self.lineages[output_index].inputs for output_index in derived),
                is_moved=not moved_outputs.isdisjoint(derived),
                derived_layers=self._find_derived_layers(parameter, derived) if is_order_unknown else (),
            )
            for parameter, derived in zip(self.inputs.items, derived_by_input, strict=True)
        ]

    @cached_property
    def edited_inputs(self) -> set[int]:
        return {input_index for input_index, change in enumerate(self.changes) if change.is_edited}

    @cached_property
    def inputs_with_changed_count(self) -> set[int]:
        """Indices of the input parameters that were removed, repeated, split or concatenated."""
        return {input_index for input_index, change in enumerate(self.changes) if change.changes_count}

    @cached_property
    def removed_inputs(self) -> set[int]:
        return {input_index for input_index, change in enumerate(self.changes) if not change.derived_indices}

    @cached_property
    def inserted_outputs(self) -> list[int]:
        """Indices of the output parameters without a source, in a model whose other parameters have sources."""
        existing_containers = {
            output.container for output, sources in zip(self.outputs, self.source_indices, strict=True) if sources
        }
        inserted = []
        for output_index, sources in enumerate(self.source_indices):
            if sources or self.outputs[output_index].container not in existing_containers:
                continue
            if output_index not in self._new_copy_indices:
                inserted.append(output_index)
        return inserted

    @cached_property
    def changes_names(self) -> bool:
        return [parameter.name for parameter in self.inputs.items] != [parameter.name for parameter in self.outputs]

    def find_input_index(self, original_name: str, output: Parameter) -> int | None:
        """Find the input parameter that the tensor `original_name` was loaded into, and that `output` derives from."""
        candidates = self._input_indices_by_name.get(original_name, {})
        default = None if self.retains_state else next(iter(candidates.values()), None)
        return candidates.get(output.conversion_index, default)

    def has_known_model_index(self, output_index: int) -> bool:
        """Whether the index in `model.parameters()` is known for an inserted or duplicated parameter.

        It is known from the config, from a layer number, or if the file lists that name or its module. A duplicate may
        also replace its source, or be appended to its module.
        """
        name = self.outputs[output_index].name
        order_source = self.inputs.order_source
        parent = next(prefix for prefix in iter_prefixes(name) if prefix in self._last_retained_outputs or not prefix)
        child, _, path_in_child = name[len(parent) :].partition(".")
        if order_source == "the config" or is_number(child):
            return True
        sources = self.source_indices[output_index]
        if sources and all(self.lineages[index].is_new for index in self.changes[sources[0]].derived_indices):
            return True  # it replaces its source
        if order_source != "the file":
            return False
        if name in self.index.original.tensors:
            return True
        if sources:
            return self._last_retained_outputs.get(parent, -1) < output_index
        return not path_in_child

    @cached_property
    def _input_indices_by_name(self) -> Mapping[str, Mapping[int | None, int]]:
        """For each original tensor, the input parameters that it was loaded into, by `conversion_index`."""
        indices_by_name: dict[str, dict[int | None, int]] = defaultdict(dict)
        for input_index, parameter in enumerate(self.inputs.items):
            for name in parameter.stored_names:
                indices_by_name[name][parameter.conversion_index] = input_index
        return indices_by_name

    @cached_property
    def _new_copy_indices(self) -> set[int]:
        """Indices of the output parameters in a model copy, such as `ema` or `target`, that the edits created."""
        input_paths = with_ancestors(parameter.name for parameter in self.inputs.items)
        return {index for index, path in find_model_copies(self.outputs).items() if path not in input_paths}

    @cached_property
    def _last_retained_outputs(self) -> dict[str, int]:
        """For each prefix, the index of the last output parameter below it that is not inserted or duplicated."""
        last_indices = {}
        for output_index, lineage in enumerate(self.lineages):
            if not lineage.is_new:
                for prefix in iter_prefixes(self.outputs[output_index].name):
                    last_indices[prefix] = output_index
        return last_indices

    @cached_property
    def _source_layers(self) -> Mapping[Layer | None, set[Layer | None]]:
        """For each output layer, the input layers that its parameters are derived from."""
        source_layers: dict[Layer | None, set[Layer | None]] = defaultdict(set)
        for output, sources in zip(self.outputs, self.source_indices, strict=True):
            layers = (parse_layer(self.inputs.items[input_index].name) for input_index in sources)
            source_layers[parse_layer(output.name)].update(layers)
        return source_layers

    def _map_containers(self, lineages: Sequence[Lineage]) -> defaultdict[str, set[str]]:
        """Map each input container to the output containers of its parameters, not counting duplicates."""
        output_containers = defaultdict(set)
        for output, lineage in zip(self.outputs, lineages, strict=True):
            if not lineage.is_new:
                for input_index in self._find_source_indices(output, lineage):
                    output_containers[self.inputs.items[input_index].container].add(output.container)
        return output_containers

    def _find_source_indices(self, output: Parameter, lineage: Lineage) -> list[int]:
        input_indices = (self.find_input_index(name, output) for name in dict.fromkeys(lineage.original_names))
        return [input_index for input_index in input_indices if input_index is not None]

    def _get_lineage(self, output: Parameter) -> Lineage:
        lineages = [self._filter_blend_steps(self.index.lineages[name]) for name in output.stored_names]
        if not lineages:
            lineages = [Lineage(None)]
        was_converted = any(
            None not in self._input_indices_by_name.get(name, [None]) for name in lineages[0].original_names
        )
        is_converted = output.conversion_index is not None or was_converted
        if not self.retains_state or not is_converted:
            return lineages[0]
        model_steps = self._convert_steps(output, lineages)
        if model_steps is None:
            raise OptimizerPropagationError(
                f"the model fuses or splits {format_name_list(output.stored_names, 2)} on loading, "
                "so their optimizer state can only be retained, removed or reset as a unit"
            )
        return lineages[0]._replace(steps=model_steps)

    def _filter_blend_steps(self, lineage: Lineage) -> Lineage:
        if self.includes_blends or not lineage.steps:
            return lineage
        return lineage._replace(steps=tuple(step for step in lineage.steps if step is not ValueChange.BLENDED))

    def _convert_steps(self, output: Parameter, lineages: Sequence[Lineage]) -> tuple[TensorChange, ...] | None:
        """Return the edits of `output` in the model's layout, given the `lineages` of its stored tensors.

        Returns None unless those tensors are from one input parameter, and all have the same edits in that layout.
        """
        input_index = self.find_input_index(lineages[0].original_name or "", output)
        if input_index is None:
            return None
        input_names = self.inputs.items[input_index].stored_names
        source_indices: dict[str | None, int] = {name: index for index, name in enumerate(input_names)}
        results = {
            _convert_stored_steps(lineage, source_indices.get(lineage.original_name), index, output.conversion_index)
            for index, lineage in enumerate(lineages)
        }
        steps = results.pop()
        is_complete = len(lineages) == len(input_names) or any(map(callable, steps or ()))
        return steps if is_complete and not results else None

    def _find_derived_layers(
        self, parameter: Parameter, derived_indices: Sequence[int]
    ) -> list[tuple[int, tuple[TensorChange, ...]]]:
        """Compute `ParameterChange.derived_layers`. It is empty unless each such layer has only one source layer."""
        input_layer = parse_layer(parameter.name)
        if input_layer is None:
            return []
        derived_layers = []
        for output_index in derived_indices:
            name = self.outputs[output_index].name
            layer = parse_layer(name)
            if layer is None or self._source_layers[layer] != {input_layer}:
                return []
            if strip_layer_prefix(name) != strip_layer_prefix(parameter.name):
                return []
            derived_layers.append((layer[1], self.lineages[output_index].steps))
        return derived_layers

    def _find_moved_output_parameters(self) -> set[int]:
        """Find the output parameters in each range whose order differs from the input order."""
        first_sources = {index: sources[0] for index, sources in enumerate(self.source_indices) if sources}
        prefix_maxima = accumulate(first_sources.values(), max)
        suffix_minima = reversed(list(accumulate(reversed(first_sources.values()), min)))
        return {
            output_index
            for output_index, maximum, minimum in zip(first_sources, prefix_maxima, suffix_minima, strict=True)
            if maximum != minimum
        }


def _convert_stored_steps(
    lineage: Lineage, source_index: int | None, output_index: int, conversion_index: int | None
) -> tuple[TensorChange, ...] | None:
    """Return the steps of one input of a conversion for its result `conversion_index`, or None if they are unknown.

    The steps must account for the tensor's move from `source_index` to `output_index` among the conversion's inputs.
    """
    steps: list[TensorChange] = []
    for step in lineage.steps:
        if isinstance(step, ConvertedRearrangement) and step.old_index == source_index and conversion_index is not None:
            steps.append(step.model_steps[conversion_index])
            source_index = step.new_index
        elif callable(step):
            return None
        else:
            steps.append(step)
    return tuple(steps) if source_index == output_index else None
