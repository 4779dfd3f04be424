"""Selectors that need a live model: classes, submodules, tensors, `type:`, `is:`, and names of computed weights."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn

from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.libraries.class_names import get_mro_class_names
from ckptsurgeon.model.structure.computed_weights import iter_computed_weights
from ckptsurgeon.model.structure.module_classes import unwrap_module
from ckptsurgeon.model.structure.view import LABEL, ModelView
from ckptsurgeon.names.patterns import Pattern, expand_braces
from ckptsurgeon.names.segments import is_number
from ckptsurgeon.names.selectors import MatchKind, Names, assign_negative_indices, merge_match_kinds
from ckptsurgeon.names.suggestions.typos import suggest_similar_names


class _Scope(NamedTuple):
    """A selected module, and the part of it that is selected."""

    prefix: str
    path: str  # a pattern relative to the module; empty for the entire module


class ModelNames(Names):
    """A model's names, for selectors to search. `is:trainable` also matches the tensors in `also_trainable`."""

    def __init__(self, view: ModelView, names: Collection[str], also_trainable: Collection[str] = ()) -> None:
        super().__init__(names, LABEL)
        self._view = view
        self._also_trainable = also_trainable
        self._indices_by_prefix: dict[str, Mapping[str, int]] = {}

    def get_selector_aliases(self) -> Mapping[str, str]:
        """Map each stored tensor of a computed weight to that weight's name: `fc.weight` selects `fc.weight_orig`."""
        weights = iter_computed_weights(self._view)
        return {stored: weight.name for weight in weights for stored in weight.stored_names if stored in self.all}

    def get_negative_indices(self, prefix: str) -> Mapping[str, int]:
        """Return the negative index of each child of `prefix`, including named children of a container module."""
        module = self._view.modules.get(prefix)
        if not isinstance(module, (nn.Sequential, nn.ModuleDict)):
            return super().get_negative_indices(prefix)
        if prefix not in self._indices_by_prefix:
            children = [key for key in torch_private.get_children(module) if prefix + key in self.paths]
            self._indices_by_prefix[prefix] = (
                super().get_negative_indices(prefix)
                if all(map(is_number, children))
                else assign_negative_indices(children)
            )
        return self._indices_by_prefix[prefix]

    def find_module_matches(self, selector: object) -> dict[str, MatchKind]:
        if isinstance(selector, str) and selector.startswith("is:"):
            return self._find_tensors_by_role(selector.strip())
        if isinstance(selector, torch.Tensor):
            return self._find_tensor_matches(selector)
        if isinstance(selector, nn.ParameterList) and selector not in self._view.modules.values():
            return self.find_matches(list(selector))
        if isinstance(selector, str):
            return self._find_tensors_by_type_name(selector)
        if isinstance(selector, type) and issubclass(selector, nn.Module):
            prefixes = [prefix for prefix, module in self._view.modules.items() if isinstance(module, selector)]
            class_name = selector.__name__
        elif isinstance(selector, nn.Module):
            prefixes = self._find_module_prefixes(selector)
            class_name = type(selector).__name__
        else:
            raise _build_selector_type_error(selector)
        return self._find_tensors_in_scopes([_Scope(prefix, "") for prefix in prefixes], class_name, label=class_name)

    def _find_tensors_by_type_name(self, selector: str) -> dict[str, MatchKind]:
        """Return the tensors that the `type:` selector `selector` matches."""
        expression = selector.removeprefix("type:")
        scopes: list[_Scope] = []
        for alternative, _ in expand_braces(expression.strip()):
            scopes += self._iter_scopes_of_type(alternative)
        return self._find_tensors_in_scopes(scopes, expression.partition(".")[0], label=repr(selector))

    def _find_tensors_in_scopes(self, scopes: list[_Scope], class_name: str, label: str) -> dict[str, MatchKind]:
        """Return the tensors in `scopes`. `class_name` and `label` describe the selector if none matches."""
        patterns = {path: Pattern(path) for path in {scope.path for scope in scopes}}
        matches = merge_match_kinds(
            match for prefix, path in scopes for match in self.iter_matching_names(patterns[path], prefix)
        )
        if not matches:
            raise SurgeryError(f"{label} matches no tensor in the model.", self._suggest_selector(class_name, scopes))
        return matches

    def _find_module_prefixes(self, module: nn.Module) -> list[str]:
        """Return the prefixes of `module`. A slice such as `model[:2]` is a new container, so its children are used."""
        module = unwrap_module(module)
        prefixes = [prefix for prefix, submodule in self._view.modules.items() if submodule is module]
        if prefixes:
            return prefixes
        if isinstance(module, (nn.Sequential, nn.ModuleList)):
            return [prefix for child in module.children() for prefix in self._find_module_prefixes(child)]
        raise SurgeryError(
            f"The selected {type(module).__name__} is not a part of the model.", "Pass a submodule of the model."
        )

    def _find_tensor_matches(self, tensor: torch.Tensor) -> dict[str, MatchKind]:
        names = self._names_by_tensor_id.get(id(tensor))
        if not names:
            raise SurgeryError(
                f"The selected {type(tensor).__name__} of shape {tuple(tensor.shape)} is not a tensor of the model.",
                "Pass the parameter or buffer itself rather than a copy or its .data, or select it by name.",
            )
        return dict.fromkeys(names, MatchKind.NAMED)

    @cached_property
    def _names_by_tensor_id(self) -> Mapping[int, list[str]]:
        names_by_id: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self._view.get_registered_tensors().items():
            if name in self.all:
                names_by_id[id(tensor)].append(name)
        return names_by_id

    def _find_tensors_by_role(self, selector: str) -> dict[str, MatchKind]:
        """Return the tensors that the `is:` selector `selector` matches."""
        tensors = {**self._view.tensors, **self._view.non_persistent}
        parameters = [name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)]
        if selector == "is:trainable":
            names = {name for name in parameters if tensors[name].requires_grad or name in self._also_trainable}
            if names:
                names.update(self._also_trainable)
        elif selector == "is:buffer":
            names = tensors.keys() - parameters
        elif selector == "is:optimizer":
            raise SurgeryError(
                f"{selector!r} does not apply to a model, which contains no optimizer state.",
                "Pass its optimizer as optimizer=.",
            )
        else:
            raise SurgeryError(f"{selector!r} is not a selector.", "Use is:trainable, is:buffer or is:optimizer.")
        matches = {name: MatchKind.INDIRECT for name in self.all if name in names}
        if not matches:
            raise SurgeryError(f"{selector!r} matches no tensor in the model.")
        return matches

    def _iter_scopes_of_type(self, expression: str) -> Iterator[_Scope]:
        """For an `expression` such as `Linear` or `Linear.bias`, yield a scope for each module of that class."""
        class_pattern, _, path = expression.removeprefix("torch.").removeprefix("nn.").partition(".")
        modules = self._view.modules
        classes = {
            cls
            for cls in set(map(type, modules.values()))
            if any(fnmatchcase(base_name, class_pattern) for base_name in get_mro_class_names(cls))
        }
        for prefix, module in modules.items():
            if type(module) in classes and ("*" not in class_pattern or _has_own_parameters(module)):
                yield _Scope(prefix, path)

    def _suggest_selector(self, class_name: str, scopes: list[_Scope]) -> str:
        if not scopes:
            class_names = {
                type(module).__name__ for prefix, module in self._view.modules.items() if prefix[:-1] in self.paths
            }
            return suggest_similar_names(class_name, [f"type:{name}" for name in sorted(class_names)])
        prefix, path = scopes[0]
        relative_paths = [name[len(prefix) :] for name in self.paths if name.startswith(prefix)]
        return suggest_similar_names(path, relative_paths) or "The selected module has neither parameters nor buffers."


def _build_selector_type_error(selector: object) -> SurgeryError:
    if isinstance(selector, Iterator):
        return SurgeryError(
            f"A {type(selector).__name__} is not a selector, because it can be iterated only once.",
            "Convert it with list(...).",
        )
    return SurgeryError(
        f"A {type(selector).__name__} is not a selector.",
        'Pass a name such as "fc.weight", a module class, a submodule, a Parameter, or a list of these.',
    )


def _has_own_parameters(module: nn.Module) -> bool:
    return "parametrizations" in torch_private.get_children(module) or any(
        value is not None for value in torch_private.get_own_parameters(module).values()
    )
