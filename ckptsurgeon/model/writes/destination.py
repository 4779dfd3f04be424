"""A live model as the destination of a load, a restore or a reinitialisation."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ckptsurgeon.devices.torch_bridge import TorchTensor, as_lazy_tensor, is_dense_tensor
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.libraries import bitsandbytes_api
from ckptsurgeon.libraries.transformers_api import ModelConversions
from ckptsurgeon.model.integrations import library_aliases
from ckptsurgeon.model.structure import patch_grids
from ckptsurgeon.model.structure.selectors import ModelNames
from ckptsurgeon.model.structure.ties import find_ties
from ckptsurgeon.model.structure.uninitialized_buffers import find_uninitialized_buffers
from ckptsurgeon.model.structure.view import ModelView, is_value_tensor
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.patch_grid import PatchGrid
from ckptsurgeon.names.quantization.weights import QuantizedWeight, QuantizedWeights, find_quantized_weights
from ckptsurgeon.names.selectors import Selection, Selector
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.tensors.lazy import LazyTensor, Shape


class ModelDestination(Destination):
    """A `Destination` over `state`, the model's values that an operation may write."""

    tensors: dict[str, LazyTensor]

    def __init__(self, view: ModelView, state: Mapping[str, Any]) -> None:
        self.view = view
        self.state = state
        self.non_persistent = view.non_persistent
        # Opaque values, such as extra state and sparse or quantized tensors, can be loaded only by their own module.
        self.opaque: set[str] = set()
        if view.custom_loaders:
            self.opaque = {name for name, value in state.items() if not is_value_tensor(name, value)}
        self.uninitialized: set[str] = set()
        if view.custom_loaders or not view.has_only_ordinary_tensors:
            self.uninitialized = {name for name, value in state.items() if is_lazy(value)}
        shapeless = self.opaque | self.uninitialized
        tensors = {
            name: self._create_placeholder(name, (0,)) if name in shapeless else as_lazy_tensor(value)
            for name, value in state.items()
        }
        super().__init__(tensors, ModelNames(view, state), lambda _: self._ties)

    @classmethod
    def build_for_load(cls, view: ModelView) -> ModelDestination:
        """Build a destination over the state_dict of `view`, and the tensors that custom loaders omit from it."""
        unsaved = {name: tensor for name, tensor in view.unsaved.items() if name not in view.state}
        return cls(view, {**view.state, **unsaved} if unsaved else view.state)

    @classmethod
    def build_for_reinit(cls, view: ModelView) -> ModelDestination:
        """Build a destination over the plain parameters and buffers of `view`, ignoring state-dict hooks."""
        tensors = {**view.tensors, **view.non_persistent}
        if not view.has_only_ordinary_tensors:
            tensors = {name: tensor for name, tensor in tensors.items() if is_dense_tensor(tensor)}
        return cls(view, tensors)

    def _create_placeholder(self, name: str, shape: Shape) -> LazyTensor:
        """Return a meta tensor of `shape` for `name`, which is an opaque value or a lazy module's tensor."""
        dtype = self.state[name].dtype if name in self.uninitialized else None
        return TorchTensor(torch.empty(shape, dtype=dtype, device="meta"))

    @cached_property
    def _ties(self) -> Ties:
        if self.view.are_tensors_disjoint(self.state.values()):
            return Ties()
        if not self.opaque:
            return find_ties(self.state)
        return find_ties({name: value for name, value in self.state.items() if name not in self.opaque})

    @cached_property
    def quantized(self) -> QuantizedWeights:
        view = self.view
        weights = find_quantized_weights(self.tensors if view.custom_loaders or view.may_be_quantized else {})
        if view.custom_loaders:  # every bitsandbytes layer is a custom loader
            packed = (
                name
                for name, value in self.state.items()
                if name not in weights and bitsandbytes_api.is_quantized_parameter(value)
            )
            weights.update(QuantizedWeights.from_weights(QuantizedWeight("bitsandbytes", name, ()) for name in packed))
        return weights

    def is_parameter(self, name: str) -> bool:
        return isinstance(self.state[name], nn.Parameter)

    def has_values(self, name: str) -> bool:
        return not self.state[name].is_meta and name not in self._uninitialized_buffers

    @cached_property
    def _uninitialized_buffers(self) -> set[str]:
        return find_uninitialized_buffers(self.view).names

    def select_names_for_load(self, only: Selector | None, exclude: Selector | None) -> Selection:
        """Return the selection for `only` and `exclude`. Here `exclude` may also match non-persistent buffers."""
        if exclude is None or not self.non_persistent:
            return self.names.select_names(only, exclude)
        names = ModelNames(self.view, dict.fromkeys([*self.state, *self.non_persistent]))
        # An index such as `-1` still counts only the modules that have a state_dict.
        names.paths = self.names.paths
        excluded = names.find_matches(exclude)
        selected = {
            name: match_kind
            for name, match_kind in self.names.select_names(only).selected.items()
            if name not in excluded
        }
        if not selected:
            raise SurgeryError(
                f"All selected tensors are also excluded: exclude matches {format_name_list(list(excluded))}."
            )
        return Selection(selected, excluded)

    def accepts_any_shape(self, name: str) -> bool:
        return self.view.find_custom_loader(name) is not None

    def adapt_to_source(self, sources: dict[str, str], get_shape: Callable[[str], Shape]) -> None:
        """Remove opaque values, which their modules load, from `sources`. Set lazy shapes from `get_shape`."""
        for name in self.opaque:
            sources.pop(name, None)
        for name in self.uninitialized & sources.keys():
            self.tensors[name] = self._create_placeholder(name, get_shape(sources[name]))

    def get_skip_reason(self, name: str) -> str | None:
        if name in self.view.unsaved and name not in self.view.state:
            return "not in the source, nor in the model's own state_dict"
        return super().get_skip_reason(name) or self._transformers_models.get_skip_reason(name)

    def get_missing_tensor_advice(self, name: str) -> str | None:
        tied_name = self._transformers_models.find_broken_tie(name)
        if tied_name:
            return (
                f"The config ties it to {escape_control_characters(tied_name)}, but the model does not, "
                "as after to_empty or init_empty_weights. Call model.tie_weights() first."
            )
        return None

    def find_patch_grids(self, table_name: str) -> Iterable[PatchGrid]:
        return patch_grids.find_patch_grids(self.view.modules, table_name)

    def find_aliases(self, source: Collection[str]) -> dict[str, Sequence[str]]:
        return library_aliases.adjust_aliases_for_peft(self.view, super().find_aliases(source), source)

    def find_conversions(self, source: Collection[str]) -> Iterable[ModelConversions]:
        @cache
        def get_shapes() -> dict[str, Shape]:
            aliases_by_name = self.find_aliases(source)
            return {alias: self.tensors[name].shape for name, aliases in aliases_by_name.items() for alias in aliases}

        return self._transformers_models.iter_conversions(get_shapes)

    @cached_property
    def _transformers_models(self) -> library_aliases.TransformersModels:
        return library_aliases.TransformersModels(self.view)
