"""Decides whether an init method produces the same values for a tensor as the model's constructor."""

from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from torch import nn

from ckptsurgeon.init.constructors.effects import (
    AttributeAssignment,
    ChildMethodCall,
    Effect,
    InitMethodCall,
    PossibleWrite,
    WeightNormalization,
    find_effects,
)
from ckptsurgeon.init.constructors.inferred_factory import (
    get_adapter_prefixes,
    get_constructed_class,
    get_constructed_name,
)
from ckptsurgeon.init.init_methods import find_init_methods
from ckptsurgeon.libraries import torch_private, transformers_api
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.names.segments import iter_prefixes, with_ancestors

_ARCHITECTURE_PACKAGES = ("timm.models.", "torchvision.models.")
_LIBRARY_PACKAGES = ("timm.", "torchvision.", "transformers.")


class Discrepancy(NamedTuple):
    """The reason why a tensor's values may differ from the constructor's."""

    cause: str
    lacks_outer_model: bool = False


class _AuditedModule(NamedTuple):
    class_name: str
    effects: Sequence[Effect]
    writes: Sequence[PossibleWrite]  # the writes outside of the init methods that reinit calls
    method_order: Sequence[str]
    is_pretrained_model: bool
    outer_model_discrepancy: Discrepancy | None  # set for a library's submodule that is used without its outer model


class ConstructorAudit:
    """Analyses the constructors of the ancestors of `names`, except `trusted_prefixes`, which a factory builds."""

    def __init__(
        self,
        view: ModelView,
        names: Collection[str],
        computed_names: Collection[str],
        trusted_prefixes: Collection[str],
    ) -> None:
        self._view = view
        self._computed_names = computed_names
        self._tensor_attributes = frozenset(name.rpartition(".")[2] for name in (*view.tensors, *computed_names))
        self._adapter_prefixes = get_adapter_prefixes(view)
        self._modules: dict[str, _AuditedModule] = {}
        owner_names = {name.rpartition(".")[0] for name in names}
        for prefix in ["", *(f"{path}." for path in with_ancestors(owner_names))]:
            if prefix not in trusted_prefixes and not self._is_plain_torch_module(view.modules[prefix]):
                self._modules[prefix] = self._audit_module(prefix)

    def find_discrepancy(self, names: Sequence[str], owner_prefix: str, method_name: str | None) -> Discrepancy | None:
        """Return why the values that `method_name` wrote to `names` may differ from the constructor's, or None.

        `names` are the names of one tensor, and `method_name` is a method of the module at `owner_prefix`. It is None
        if the values are known to equal that module's constructor values.
        """
        if not self._modules:
            return None
        for prefix in iter_prefixes(owner_prefix):
            module = self._modules.get(prefix)
            if module is None or (prefix == owner_prefix and method_name is None):
                continue
            if module.outer_model_discrepancy:
                return module.outer_model_discrepancy
            if prefix == owner_prefix and method_name is not None:
                discrepancy = self._find_method_discrepancy(module, prefix, names, method_name)
            else:
                discrepancy = self._find_write_discrepancy(module, module.writes, prefix, names)
            if discrepancy:
                return discrepancy
        return None

    def is_in_adapter(self, name: str) -> bool:
        return name.startswith(self._adapter_prefixes)

    @staticmethod
    def _is_plain_torch_module(module: nn.Module) -> bool:
        return torch_private.is_defined_in_torch_nn(type(module)) and transformers_api.INITIALIZED_FLAG not in vars(
            module
        )

    def _audit_module(self, prefix: str) -> _AuditedModule:
        module = self._view.modules[prefix]
        module_class = get_constructed_class(module)
        effects = list(self._find_effects(prefix, "__init__"))
        return _AuditedModule(
            module_class.__name__,
            effects,
            [effect for effect in effects if isinstance(effect, PossibleWrite) and effect.init_method is None],
            [method.name for method in find_init_methods(module_class)],
            transformers_api.is_pretrained_model(module),
            self._find_outer_model_discrepancy(prefix),
        )

    def _find_effects(self, prefix: str, method_name: str) -> Iterator[Effect]:
        """Yield the effects of a module's method. A child's method that may write counts as writing the whole child."""
        module_class = get_constructed_class(self._view.modules[prefix])
        for effect in find_effects(module_class, method_name, self._tensor_attributes):
            if not isinstance(effect, ChildMethodCall):
                yield effect
            elif self._is_writing_method(f"{prefix}{effect.path}.", effect.name):
                yield PossibleWrite(effect.path)

    def _is_writing_method(self, prefix: str, method_name: str) -> bool:
        if prefix not in self._view.modules:
            return False
        if method_name in torch_private.RESET_METHODS:
            return True
        return any(isinstance(effect, PossibleWrite) for effect in self._find_effects(prefix, method_name))

    def _find_outer_model_discrepancy(self, prefix: str) -> Discrepancy | None:
        """Return a discrepancy if the module at `prefix` is a library's submodule without its outer model.

        In these libraries, the outermost constructor initialises all layers.
        """
        module = self._view.modules[prefix]
        module_class = get_constructed_class(module)
        is_marked = transformers_api.INITIALIZED_FLAG in vars(module)
        if not is_marked and not module_class.__module__.startswith(_LIBRARY_PACKAGES):
            return None
        ancestors = [self._view.modules[ancestor] for ancestor in iter_prefixes(prefix)]
        if module_class.__module__.startswith(_ARCHITECTURE_PACKAGES):
            lacks_outer_model = True
        elif any(map(transformers_api.is_pretrained_model, ancestors)):
            lacks_outer_model = False
        else:
            lacks_outer_model = is_marked or all(
                torch_private.is_defined_in_torch_nn(type(module)) for module in ancestors[1:]
            )
        if not lacks_outer_model:
            return None
        library = "transformers" if is_marked else module_class.__module__.partition(".")[0]
        cause = f"this {module_class.__name__} was initialised with a {library} model, whose arguments are unknown"
        return Discrepancy(cause, lacks_outer_model=True)

    def _find_method_discrepancy(
        self, module: _AuditedModule, prefix: str, names: Sequence[str], method_name: str
    ) -> Discrepancy | None:
        """Return a discrepancy if the constructor does not call `method_name`, or modifies `names` afterwards."""
        call = InitMethodCall(method_name)
        if call in module.effects:
            later_effects = module.effects[module.effects.index(call) + 1 :]
        elif module.is_pretrained_model:  # the outer model's `post_init` calls it
            later_effects = []
        else:
            return Discrepancy(
                f"{module.class_name}.__init__ does not call {method_name} unconditionally, "
                "without arguments and for the whole module"
            )
        if names[0] in self._computed_names and self._has_weight_norm_before_init(names[0], prefix):
            return Discrepancy(f"weight norm is applied before {module.class_name}.{method_name} runs")
        # Writes within an init method that reinit calls later are reproduced. Writes of an earlier method are not.
        earlier_methods = module.method_order[: module.method_order.index(method_name)]
        writes = []
        for effect in later_effects:
            if isinstance(effect, AttributeAssignment):
                writes.append(PossibleWrite(effect.name, is_assignment=True))
            elif isinstance(effect, PossibleWrite) and effect.init_method in (None, *earlier_methods):
                writes.append(effect)
        return self._find_write_discrepancy(module, writes, prefix, names)

    def _has_weight_norm_before_init(self, name: str, owner_prefix: str) -> bool:
        """Whether weight norm precedes the init methods in a constructor between `owner_prefix` and `name`."""
        for prefix in iter_prefixes(name):
            if prefix.startswith(owner_prefix) and prefix in self._modules:
                effects = self._modules[prefix].effects
                if prefix == owner_prefix:
                    effects = list(takewhile(lambda effect: not isinstance(effect, InitMethodCall), effects))
                if WeightNormalization() in effects:
                    return True
        return False

    def _find_write_discrepancy(
        self, module: _AuditedModule, writes: Sequence[PossibleWrite], prefix: str, names: Sequence[str]
    ) -> Discrepancy | None:
        if not writes:
            return None
        for name in names:
            if not name.startswith(prefix):
                continue
            constructed_name = get_constructed_name(self._view, name, prefix)
            # A tie has the values of its first name, so an assignment to another name does not change them.
            if any(
                write.matches_name(constructed_name) for write in writes if name == names[0] or not write.is_assignment
            ):
                return Discrepancy(f"{module.class_name}.__init__ has init code that cannot be run separately")
        return None
