"""Finds the effects that a module's constructor may have on tensors, apart from building its children.

Code can modify a tensor only after it has obtained it: by its attribute name, or by enumerating parameters. So each
such access counts as a write. That is an overestimate, whose consequence is an error and never incorrect values.
"""

import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

from ckptsurgeon.init.constructors.name_references import NameReference, find_name_references
from ckptsurgeon.init.init_methods import find_init_methods
from ckptsurgeon.libraries import peft_api, torch_private, transformers_api

_METADATA_ATTRIBUTES = frozenset((
    "shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_meta", "requires_grad", "requires_grad_",
    "register_hook", "new_empty", "new_zeros", "new_ones",
))  # fmt: skip
_ENUMERATORS = frozenset(("parameters", "named_parameters", "get_parameter", "state_dict"))
_MODULE_ITERATORS = (("apply",), ("modules",), ("named_modules",))
_WRITING_NAME = re.compile(r"(?!requires_grad_|_)\w*[^_]_|data|init|init_\w+|\w+_init")
_INIT_METHOD_NAME = re.compile(r"(?!__).*(init|reset_parameters).*")
_MODEL_LIBRARIES = ("timm", "torchvision", "transformers", "diffusers", "peft")


@dataclass(frozen=True)
class PossibleWrite:
    """The tensors that one access may change, relative to the constructor's module."""

    path: str  # a tensor's name, or a module's name for all below it. Empty for the whole module.
    attribute: str | None = None  # restricts the write to the tensors with this last segment
    is_assignment: bool = False  # the write replaces the tensor under this name, but not under the other names of a tie
    init_method: str | None = None  # the init method that contains the write, if reinit calls that method

    def matches_name(self, name: str) -> bool:
        is_below = not self.path or name == self.path or name.startswith(f"{self.path}.")
        return is_below and self.attribute in (None, name.rpartition(".")[2])


@dataclass(frozen=True)
class InitMethodCall:
    """An unconditional call of an init method, made in the way that reinit makes it."""

    name: str


@dataclass(frozen=True)
class AttributeAssignment:
    """An assignment to `self.name`. An init method that ran earlier did not see this value."""

    name: str


@dataclass(frozen=True)
class ChildMethodCall:
    path: str
    name: str


@dataclass(frozen=True)
class WeightNormalization:
    """A use of weight norm. Later init code writes a computed weight, and its values are lost."""


type Effect = PossibleWrite | InitMethodCall | AttributeAssignment | ChildMethodCall | WeightNormalization


@dataclass(frozen=True)
class _Use:
    """A reference, with the context in which the constructor reaches it."""

    reference: NameReference
    is_self: bool  # the reference's variable is the module
    is_argument: bool  # the reference's variable is an argument of the enclosing function
    is_apply_argument: bool
    init_method: str | None
    applied_path: str  # the path of the module that the enclosing function is applied to


@dataclass(frozen=True)
class _Frame:
    function: FunctionType
    code: CodeType  # the code of `function`, or of a function nested in it
    self_name: str | None
    is_conditional: bool = False
    init_method: str | None = None
    applied_path: str = ""


@lru_cache(maxsize=4096)
def find_effects(module_class: type, method_name: str, tensor_attributes: frozenset[str]) -> tuple[Effect, ...]:
    """Return the effects of a method and of the code that it reaches, in order.

    `tensor_attributes` are the last segments of the names of the model's tensors.
    """
    steps = _trace_method(module_class, method_name)
    has_writing_name = any(_matches_write_name_pattern(step.reference) for step in steps if isinstance(step, _Use))
    effects: list[Effect] = []
    for step in steps:
        if isinstance(step, _Use):
            writes = _find_writes(step, module_class, tensor_attributes, has_writing_name)
            effects += [replace(write, init_method=step.init_method) for write in writes]
            effects += _find_non_write_effects(step)
        else:
            effects.append(step)
    return tuple(effects)


def _matches_write_name_pattern(reference: NameReference) -> bool:
    return any(_WRITING_NAME.fullmatch(name) for name in (reference.variable, *reference.attributes))


def _find_writes(
    use: _Use, module_class: type, tensor_attributes: frozenset[str], has_writing_name: bool
) -> Iterator[PossibleWrite]:
    is_local = use.reference.scope == "local" and not use.is_self
    if use.is_apply_argument and is_local and use.is_argument:
        yield PossibleWrite("")  # a function that the caller chooses
    attributes = use.reference.attributes
    if attributes:
        has_known_owner = use.is_self and not isinstance(getattr(module_class, attributes[0], None), property)
        yield from _find_attribute_writes(use, tensor_attributes, has_writing_name, has_known_owner)


def _find_attribute_writes(
    use: _Use, tensor_attributes: frozenset[str], has_writing_name: bool, has_known_owner: bool
) -> Iterator[PossibleWrite]:
    """Yield the writes through each attribute of `use`. With `has_known_owner`, the chain starts at `self`."""
    reference = use.reference
    attributes = reference.attributes
    is_local_method_call = reference.is_method_call and reference.scope == "local" and not use.is_self
    for index, attribute in enumerate(attributes):
        owner = ".".join(attributes[:index]) if has_known_owner else use.applied_path
        is_last = index == len(attributes) - 1
        if attribute in _ENUMERATORS and has_writing_name:  # Freezing or counting parameters is not a write.
            yield PossibleWrite(owner)
        elif is_last and is_local_method_call:
            if _INIT_METHOD_NAME.fullmatch(attribute):
                yield PossibleWrite("")
        elif attribute in tensor_attributes and _may_write_attribute(use, index, has_writing_name):
            is_assignment = is_last and reference.is_store
            if has_known_owner:
                yield PossibleWrite(".".join(attributes[: index + 1]), is_assignment=is_assignment)
            else:
                yield PossibleWrite(owner, attribute, is_assignment)


def _may_write_attribute(use: _Use, index: int, has_writing_name: bool) -> bool:
    """Whether the access to the attribute at `index`, which has a tensor's name, can lead to a write."""
    reference = use.reference
    if reference.scope == "global":
        return False
    is_setting = use.is_argument and not use.is_self and reference.attributes[index] != "weight"
    if is_setting and not has_writing_name and not reference.is_store:
        return False  # as in `bias=config.bias`
    if index + 1 < len(reference.attributes):
        return reference.attributes[index + 1] not in _METADATA_ATTRIBUTES and not _is_custom_attribute_store(
            reference, index + 1
        )
    return reference.is_store or not reference.is_only_identity


def _is_custom_attribute_store(reference: NameReference, index: int) -> bool:
    """Whether `reference` sets a custom attribute of a tensor, as in `self.bias._no_weight_decay = True`."""
    return reference.is_store and index == len(reference.attributes) - 1 and reference.attributes[index] != "data"


def _find_non_write_effects(use: _Use) -> Iterator[Effect]:
    reference = use.reference
    if use.init_method is not None:
        return
    if "weight_norm" in (reference.variable, *reference.attributes):
        yield WeightNormalization()
    if use.is_self and reference.is_store and len(reference.attributes) == 1:
        yield AttributeAssignment(reference.attributes[0])
    if use.is_self and reference.is_method_call and len(reference.attributes) > 1:
        yield ChildMethodCall(".".join(reference.attributes[:-1]), reference.attributes[-1])


@lru_cache(maxsize=4096)
def _trace_method(module_class: type, method_name: str) -> tuple[_Use | InitMethodCall, ...]:
    if peft_api.is_wrapper_class(module_class):  # it builds adapters, which have calls of their own
        return tuple(InitMethodCall(method.name) for method in find_init_methods(module_class))
    tracer = _Tracer(module_class)
    tracer.visit_function(inspect.getattr_static(module_class, method_name, None), None, is_method=True)
    return tuple(tracer.steps)


class _Tracer:
    """Lists the references of a method, with those of the functions that it refers to inlined."""

    def __init__(self, module_class: type) -> None:
        self.steps: list[_Use | InitMethodCall] = []
        self._module_class = module_class
        self._init_methods = {method.name: method for method in find_init_methods(module_class)}
        self._visited: set[_Frame] = set()

    def visit_function(self, function: Any, caller: _Frame | None, *, is_method: bool) -> None:
        if isinstance(function, (staticmethod, classmethod)):
            function = function.__func__
            is_method = False
        if not inspect.isfunction(function):
            return
        if _get_package(function) == "torch":
            self.steps += self._find_reset_calls(function)
            return
        function = inspect.unwrap(function)
        if not inspect.isfunction(function) or _is_opaque_function(function, caller, is_method):
            return
        code = function.__code__
        self_name = code.co_varnames[0] if is_method and code.co_argcount else None
        frame = _Frame(function, code, self_name)
        if caller is not None:
            frame = replace(caller, function=function, code=code, self_name=self_name)
        if frame not in self._visited:
            self._visited.add(frame)
            self._visit_frame(frame)

    def _find_reset_calls(self, function: FunctionType) -> list[InitMethodCall]:
        """Return the reset calls that `function` makes if it is the constructor of a built-in torch layer.

        A subclass may override the reset method.
        """
        layers = [base for base in self._module_class.__mro__ if vars(base).get("__init__") is function]
        return [
            InitMethodCall(name) for layer in layers for name in torch_private.RESET_METHODS if hasattr(layer, name)
        ]

    def _visit_frame(self, frame: _Frame) -> None:
        codes = (frame.function.__code__, frame.code)
        arguments = {name for code in codes for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
        previous: _Use | None = None
        for reference in _get_name_references(frame.code):
            if isinstance(reference, CodeType):
                self_name = frame.self_name if frame.self_name in reference.co_freevars else None
                self._visit_frame(replace(frame, code=reference, self_name=self_name, is_conditional=True))
                previous = None
                continue
            is_local = reference.scope == "local"
            use = _Use(
                reference,
                is_self=is_local and reference.variable == frame.self_name,
                is_argument=is_local and reference.variable in arguments,
                is_apply_argument=previous is not None and previous.reference.attributes[-1:] == ("apply",),
                init_method=frame.init_method,
                applied_path=frame.applied_path,
            )
            self.steps.append(use)
            if not reference.is_store:
                caller = replace(frame, is_conditional=True) if reference.is_conditional else frame
                self._inline_referenced_function(use, previous, caller)
            previous = use

    def _inline_referenced_function(self, use: _Use, previous: _Use | None, caller: _Frame) -> None:
        """Inline the function that `use` refers to, if it refers to one."""
        reference = use.reference
        if use.is_apply_argument and previous is not None and previous.is_self:
            caller = replace(caller, applied_path=".".join(previous.reference.attributes[:-1]))
        if reference.scope == "super":
            self.visit_function(self._resolve_super_attribute(reference.attributes[0], caller), caller, is_method=True)
        elif use.is_self and len(reference.attributes) == 1:
            self._visit_own_method(reference, previous, caller)
        elif not use.is_self and reference.scope != "expression":
            function = _resolve_variable(reference, caller.function)
            is_base_constructor = any(vars(base).get("__init__") is function for base in self._module_class.__mro__)
            self.visit_function(function, caller, is_method=is_base_constructor)

    def _visit_own_method(self, reference: NameReference, previous: _Use | None, caller: _Frame) -> None:
        name = reference.attributes[0]
        if transformers_api.is_pretrained_class(self._module_class) and name in ("post_init", "init_weights"):
            self.steps.append(InitMethodCall(transformers_api.INIT_METHOD))
            return
        function = inspect.getattr_static(self._module_class, name, None)
        if caller.is_conditional or not self._has_reinit_call_arguments(reference, previous):
            self.visit_function(function, caller, is_method=True)
            return
        self.visit_function(function, replace(caller, init_method=caller.init_method or name), is_method=True)
        self.steps.append(InitMethodCall(name))

    def _has_reinit_call_arguments(self, reference: NameReference, previous: _Use | None) -> bool:
        method = self._init_methods.get(reference.attributes[0])
        if method is None:
            return False
        if method.arguments == "module":
            return previous is not None and previous.is_self and previous.reference.attributes in _MODULE_ITERATORS
        return method.arguments == "none" and reference.has_no_arguments

    def _resolve_super_attribute(self, name: str, caller: _Frame) -> Any:
        bases: Sequence[type] = self._module_class.__mro__
        defining_class = _get_closure_variables(caller.function).get("__class__")
        if defining_class not in bases:
            return None
        later_bases = bases[bases.index(defining_class) + 1 :]
        return next((vars(base)[name] for base in later_bases if name in vars(base)), None)


@lru_cache(maxsize=4096)
def _get_name_references(code: CodeType) -> tuple[NameReference | CodeType, ...]:
    return tuple(find_name_references(code))


def _get_package(function: FunctionType) -> str:
    return str(function.__module__).partition(".")[0]


def _is_opaque_function(function: FunctionType, caller: _Frame | None, is_method: bool) -> bool:
    """Whether `function` is library code that builds or loads other modules, or that does not handle modules at all."""
    package = _get_package(function)
    if package in sys.stdlib_module_names or package in ("numpy", "scipy"):
        return True
    if package == "transformers" and not re.match(r"transformers\.models\.(?!auto)", function.__module__):
        return True
    is_from_other_module = caller is not None and caller.function.__module__ != function.__module__
    return package in _MODEL_LIBRARIES and is_from_other_module and not is_method and "init" not in function.__name__


def _resolve_variable(reference: NameReference, function: FunctionType) -> Any:
    """Return the object that a dotted global or closure variable refers to. No property is evaluated."""
    namespace = function.__globals__ if reference.scope == "global" else _get_closure_variables(function)
    target = namespace.get(reference.variable)
    for attribute in reference.attributes:
        target = inspect.getattr_static(target, attribute, None)
    return getattr(target, "func", None) if type(target) is partial else target


def _get_closure_variables(function: FunctionType) -> dict[str, Any]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            closure[name] = cell.cell_contents
    return closure
