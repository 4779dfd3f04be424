"""Computes the constructor's values for the submodules whose factory can be inferred."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from ckptsurgeon.devices.torch_bridge import OwnedTensor
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.init.constructors.audit import Discrepancy
from ckptsurgeon.init.constructors.factory import ReferenceModel, seed_construction
from ckptsurgeon.init.constructors.inferred_factory import (
    InferredFactory,
    get_constructed_class,
    get_constructed_name,
    infer_factory,
)
from ckptsurgeon.init.init_methods import iter_method_calls
from ckptsurgeon.init.seeds import derive_seed
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.libraries.torch_deferred_writes import DeferredWrites
from ckptsurgeon.model.structure.computed_weights import ComputedWeight
from ckptsurgeon.model.structure.view import ModelView, get_tensor_owner
from ckptsurgeon.model.writes.destination import ModelDestination


@dataclass
class InferredValues:
    """The values that inferred factories produce for a selection. Keys are tensor names in the destination."""

    tensors: dict[str, Callable[[], OwnedTensor]] = field(default_factory=dict)  # each call samples one tensor
    root_prefixes: dict[str, str] = field(default_factory=dict)  # name -> the prefix of its rebuilt module
    # The model's own init methods sample these tensors from the same distribution. The methods are preferred, so that a
    # seed produces the same values by default as with init="reset_parameters".
    reproducible_names: set[str] = field(default_factory=set)
    trusted_prefixes: set[str] = field(default_factory=set)  # the modules that match their factory's output
    discrepancies: dict[str, Discrepancy] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def accepts_method(self, name: str, owner_prefix: str) -> bool:
        """Whether an init method of the module at `owner_prefix` applies to the tensor `name`."""
        if name in self.reproducible_names:
            return True
        if name in self.root_prefixes:
            return not owner_prefix.startswith(self.root_prefixes[name])
        return owner_prefix not in self.trusted_prefixes  # a constructor never saw a layer that was added later


def infer_values(
    destination: ModelDestination, computed: Sequence[ComputedWeight], names: Collection[str], seed: int
) -> InferredValues:
    """Rebuild each timm or torchvision model that contains some of `names`, and return the values."""
    values = InferredValues()
    for prefix, factory in _find_factories(destination.view, names):
        names_below = [name for name in names if name.startswith(prefix)]
        module_seed = derive_seed(seed, prefix) if prefix else seed  # two backbones of one architecture must differ
        _RebuiltModule(destination, prefix, factory, module_seed).add_values(values, computed, names_below)
    return values


def _find_factories(view: ModelView, names: Collection[str]) -> Iterator[tuple[str, InferredFactory]]:
    """Yield the prefix and the factory of each outermost ancestor of `names` whose factory can be inferred."""
    root_prefixes: tuple[str, ...] = ()
    for prefix, module in view.modules.items():
        if torch_private.is_defined_in_torch_nn(type(module)) or prefix.startswith(root_prefixes):
            continue
        factory = infer_factory(module)
        if factory is not None:
            root_prefixes += (prefix,)
            if any(name.startswith(prefix) for name in names):
                yield prefix, factory


class _RebuiltModule:
    """The module at `prefix`, paired with a new instance from its factory."""

    def __init__(self, destination: ModelDestination, prefix: str, factory: InferredFactory, seed: int) -> None:
        self._destination = destination
        self._prefix = prefix
        self._factory = factory
        self._seed = seed
        self._writes = DeferredWrites(self._derive_write_seed)
        try:
            with seed_construction(seed, set()), self._writes:
                self._reference = ReferenceModel(factory.build())
        except Exception as error:
            raise SurgeryError(
                f"Cannot rebuild the model with {factory.description}: {error!r}",
                'Pass a function that builds it as factory=, or pass init="reset_parameters".',
            ) from error

    def _derive_write_seed(self, index: int) -> int:
        return derive_seed(self._seed, str(index))

    def add_values(self, values: InferredValues, computed: Sequence[ComputedWeight], names: Collection[str]) -> None:
        modules = self._destination.view.modules
        replaced_prefixes = tuple(filter(self._is_layer_replaced, modules))
        original_names = [name for name in names if not name.startswith(replaced_prefixes)]
        with self._writes:  # deriving a computed weight reads tensors
            match = self._reference.match_tensors(self._destination, computed, original_names, self._prefix)
        values.trusted_prefixes.update(
            prefix for prefix in modules if self._has_built_class(prefix) and not prefix.startswith(replaced_prefixes)
        )
        values.tensors |= {name: partial(self._materialize_tensor, tensor) for name, tensor in match.tensors.items()}
        values.root_prefixes |= dict.fromkeys(match.tensors, self._prefix)
        values.reproducible_names |= self._find_reproducible_names(match.tensors)
        for name, description in match.mismatched.items():
            if self._destination.is_parameter(name):
                values.discrepancies[name] = Discrepancy(f"{description} by {self._factory.description}")
        for name, tensor in match.tensors.items():
            # Norm layers are often converted, as to SyncBatchNorm, and keep their values.
            if tensor.ndim > 1 and name in self._destination.view.tensors and not self._has_built_owner(name, computed):
                values.discrepancies[name] = Discrepancy(
                    f"{self._factory.description} builds a layer of a different class"
                )
        if match.tensors:
            self._add_factory_note(values, match.tensors)

    def _materialize_tensor(self, tensor: torch.Tensor) -> OwnedTensor:
        self._writes.flush_pending_writes(tensor)
        return OwnedTensor(tensor)

    def _add_factory_note(self, values: InferredValues, names: Collection[str]) -> None:
        """Add a note with the factory and its assumed argument. Add a discrepancy if the values contradict that."""
        note = f"initialised as by {self._factory.description}"
        argument = self._factory.unrecorded_argument
        dependent_names = [name for name in names if argument and self._get_built_name(name) in argument.names]
        if argument and dependent_names:
            note += f", with the default {argument.default}"
            if argument.is_contradicted:
                cause = f"the current values suggest that the model was not built with the default {argument.default}"
                values.discrepancies |= dict.fromkeys(dependent_names, Discrepancy(cause))
        values.notes.append(note)

    def _get_built_name(self, name: str) -> str:
        return get_constructed_name(self._destination.view, name, self._prefix)

    def _get_built_module(self, prefix: str) -> torch.nn.Module | None:
        return (
            self._reference.view.modules.get(self._get_built_name(prefix)) if prefix.startswith(self._prefix) else None
        )

    def _has_built_class(self, prefix: str) -> bool:
        built_module = self._get_built_module(prefix)
        module = self._destination.view.modules[prefix]
        return built_module is not None and get_constructed_class(module) is get_constructed_class(built_module)

    def _has_built_owner(self, name: str, computed: Sequence[ComputedWeight]) -> bool:
        """Whether the layer that owns the tensor `name` is an instance of the class that the factory builds."""
        name = next((weight.name for weight in computed if name in weight.stored_names), name)
        built_module = self._get_built_module(name[: name.rfind(".") + 1])
        module, _ = get_tensor_owner(name, self._destination.view.modules)
        return built_module is not None and isinstance(module, get_constructed_class(built_module))

    def _is_layer_replaced(self, prefix: str) -> bool:
        """Whether the stem or head layer at `prefix` differs from the factory's layer in class or shapes."""
        built_module = self._get_built_module(prefix)
        if built_module is None or not self._get_built_name(prefix).startswith(self._factory.replaceable_prefixes):
            return False
        parameters = dict(self._destination.view.modules[prefix].named_parameters(recurse=False))
        if any(parameter.ndim > 1 for parameter in parameters.values()) and not self._has_built_class(prefix):
            return True
        built_parameters = dict(built_module.named_parameters(recurse=False))
        return any(parameters[key].shape != built_parameters[key].shape for key in parameters.keys() & built_parameters)

    def _find_reproducible_names(self, tensors: Mapping[str, torch.Tensor]) -> set[str]:
        """Return the names whose values the init methods produce by the same operations as the constructor did."""
        all_histories = {name: self._writes.get_write_history(tensor) for name, tensor in tensors.items()}
        histories = {name: history for name, history in all_histories.items() if history}
        if not histories:
            return set()
        model = self._reference.view.modules[""]
        replay = DeferredWrites(self._derive_write_seed, protected=self._reference.tensors.values())
        try:
            with seed_construction(self._seed, set()), torch.no_grad(), self._writes, replay:
                for call in iter_method_calls(model):
                    if call.run is not None:
                        call.run()
        except Exception:  # the constructor's values need no init method
            return set()
        replayed = ModelView(model).tensors  # a method may have replaced a parameter
        replayed_histories = {name: replay.get_write_history(tensor) for name, tensor in replayed.items()}
        return {name for name in histories if replayed_histories.get(self._get_built_name(name)) == histories[name]}
