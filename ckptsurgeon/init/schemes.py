"""Initialisation schemes: a `torch.nn.init` function by name, a number, or a tensor."""

import ast
import inspect
import math
import numbers
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
lazy import torch

from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.init.seeds import Seed, derive_seed
from ckptsurgeon.names.suggestions.typos import suggest_similar_names
from ckptsurgeon.numerics.casting import build_constant_tensor, cast_lazy_tensor, validate_cast_dtypes
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import FLOAT32, DType
from ckptsurgeon.tensors.geometry import build_block_slices
from ckptsurgeon.tensors.lazy import ComputedTensor, LazyTensor, Shape
from ckptsurgeon.tensors.read_cache import FullyComputedTensor
lazy from ckptsurgeon.devices import random_tensors
lazy from ckptsurgeon.devices.torch_bridge import TorchTensor, allocate_scratch_tensor, to_array
lazy from ckptsurgeon.libraries.torch_private import use_single_thread
lazy from ckptsurgeon.model.random_generators import PrivateGeneratorMode, use_cpu_as_default_device

RESET_PARAMETERS = "reset_parameters"
"""The `init` that runs the modules' own reset and init methods, and ignores other code in their constructors."""

_CONSTANTS = {"zeros": 0, "ones": 1}
_MATRIX_FUNCTIONS = (
    "xavier_uniform",
    "xavier_normal",
    "kaiming_uniform",
    "kaiming_normal",
    "orthogonal",
    "sparse",
    "eye",
    "dirac",
)
_FUNCTIONS = ("uniform", "normal", "trunc_normal", "constant", *_MATRIX_FUNCTIONS)
_NON_ELEMENTWISE_FUNCTIONS = ("sparse", "orthogonal")  # each value depends on a full column, or on all columns
_MAX_TRIAL_SIZE = 8  # the size limit of each dimension in a scheme's trial run
_MAX_STANDARD_DEVIATIONS = 7  # the largest deviation from the mean that the overflow check expects
_GLOBAL_GENERATOR_SEED_KEY = "global"  # hashed into a seed: changing it changes seeded values


class Scheme(ABC):
    """A way to fill a tensor that needs only its name, dtype and shape."""

    text: str  # for messages, and for comparing schemes
    needs_matrix = False
    is_random = False

    @abstractmethod
    def generate_values(self, name: str, dtype: DType, shape: Shape, seed: Seed) -> LazyTensor:
        """Return new values for the tensor `name`. Validation runs now, and the values are computed when read.

        Random values are determined by `seed` and `name` alone, not by other tensors or the order of reading.
        """


def is_init_function(init: object) -> bool:
    """Whether `init` is code to run (a function that takes a module, or a method) rather than a scheme."""
    return callable(init) and _parse_torch_function(init) is None


def _parse_torch_function(value: object) -> tuple[str, dict[str, Any]] | None:
    """Return the name and the keyword arguments of a `torch.nn.init` function or a partial of one, or else None."""
    function: Any = value.func if isinstance(value, partial) else value
    if getattr(function, "__module__", None) != "torch.nn.init":
        return None
    name = function.__name__.rstrip("_")
    if not isinstance(value, partial):
        return name, {}
    if value.args:
        raise SurgeryError(
            f"The partial of {name} passes {value.args[0]!r} as the tensor argument.", "Use keyword arguments."
        )
    kwargs = {
        key: argument.item() if getattr(argument, "ndim", None) == 0 else argument
        for key, argument in value.keywords.items()
    }
    return name, kwargs


def parse_scheme(value: object) -> Scheme:
    """Convert a `torch.nn.init` function, a number, a string or a tensor to a scheme."""
    call = _parse_torch_function(value)
    if call:
        name, kwargs = call
        arguments_text = ", ".join(f"{key}={argument!r}" for key, argument in kwargs.items())
        return _build_named_scheme(f"{name}({arguments_text})", name, [], kwargs)
    if isinstance(value, numbers.Real):
        return _ConstantScheme(value)
    if isinstance(value, str):
        return _parse_scheme_text(value.strip())
    return _TensorScheme(value)


@lru_cache(maxsize=64)  # a scheme caches its trial runs, which would dominate a loop of small calls
def _parse_scheme_text(text: str) -> Scheme:
    if re.fullmatch(r"[-+]?[0-9]+", text):
        return _ConstantScheme(int(text))
    if re.fullmatch(r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|nan)", text, re.IGNORECASE):
        return _ConstantScheme(float(text))
    return _build_named_scheme(text, *_parse_call(text))


def _build_named_scheme(text: str, function: str, args: list[Any], kwargs: dict[str, Any]) -> Scheme:
    if function in _CONSTANTS and not args and not kwargs:
        return _ConstantScheme(_CONSTANTS[function])
    if function not in _FUNCTIONS:
        raise SurgeryError(
            f"{text!r} is not an init scheme.", suggest_similar_names(function, [*_CONSTANTS, *_FUNCTIONS])
        )
    scheme = _FunctionScheme(text, function, args, kwargs)
    return parse_scheme(scheme.arguments["val"]) if function == "constant" else scheme


def _parse_call(text: str) -> tuple[str, list[Any], dict[str, Any]]:
    """Split text such as `normal(std=0.01)` into name, arguments and keywords. Bare words become strings."""

    def parse_literal(node: ast.expr) -> Any:
        return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)

    try:
        node = ast.parse(text, mode="eval").body
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        function = ast.unparse(call.func).rpartition("init.")[2].rstrip("_").lower()
        return (
            function,
            [parse_literal(arg) for arg in call.args],
            {str(kw.arg): parse_literal(kw.value) for kw in call.keywords},
        )
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise SurgeryError(
            f"{text!r} is not an init scheme.",
            "Specify a scheme such as zeros, 0.5, normal(std=0.01) or kaiming_normal(mode=fan_out).",
        ) from error


class _ConstantScheme(Scheme):
    def __init__(self, value: Any) -> None:
        self.value = value
        self.text = f"the constant {value}"

    def generate_values(self, name: str, dtype: DType, shape: Shape, seed: Seed) -> LazyTensor:
        return build_constant_tensor(self.value, dtype, shape, name)


class _TensorScheme(Scheme):
    def __init__(self, value: object) -> None:
        if not isinstance(value, (torch.Tensor, np.ndarray)):
            raise SurgeryError(
                f"{value!r} is not an init scheme.", 'Pass a scheme name such as "zeros", a number, or a tensor.'
            )
        self.tensor = torch.as_tensor(value).detach().clone()
        self.text = f"the tensor at {id(value):#x}"

    def generate_values(self, name: str, dtype: DType, shape: Shape, seed: Seed) -> LazyTensor:
        if self.tensor.ndim and self.tensor.shape != shape:
            raise SurgeryError(
                f"{escape_control_characters(name)} has shape {shape}, "
                f"but the init tensor has shape {tuple(self.tensor.shape)}.",
                "Specify a separate rule for each tensor, with a value of that tensor's shape.",
            )
        data = TorchTensor(self.tensor.expand(shape))
        validate_cast_dtypes(data.dtype, dtype, name)
        return data


class _FunctionScheme(Scheme):
    """A `torch.nn.init` function with its arguments."""

    def __init__(self, text: str, function: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.text = text
        self.name = function
        self.needs_matrix = function in _MATRIX_FUNCTIONS
        self.function = getattr(torch.nn.init, function + "_")
        parameters = inspect.signature(self.function).parameters
        self.is_random = "generator" in parameters
        options = [parameter for name, parameter in parameters.items() if name not in ("tensor", "generator")]
        try:
            self.arguments = inspect.Signature(options).bind(*args, **kwargs).arguments
        except TypeError as error:
            expected = ", ".join(parameter.name for parameter in options) or "no arguments"
            raise SurgeryError(
                f"{text!r} is not a valid scheme: {error}.", f"{function} accepts {expected}."
            ) from error
        self._cached_fills: dict[tuple[DType, Shape], Sequence[random_tensors.RandomFill]] = {}
        self._cached_failure_reason = cache(self._find_failure_reason)

    def generate_values(self, name: str, dtype: DType, shape: Shape, seed: Seed) -> LazyTensor:
        fills = self._cached_fills.get((dtype, shape))
        if fills is None:
            sampling_dtype = self._choose_sampling_dtype(name, dtype, shape)
            if self.name in _NON_ELEMENTWISE_FUNCTIONS or not self.is_random or 0 in shape:
                data = self._generate_non_elementwise_values(sampling_dtype, shape, derive_seed(seed.get_value(), name))
                return cast_lazy_tensor(data, dtype, name)
            function = partial(self.function, **self.arguments)
            sampler = random_tensors.trace_sampling_call(function, sampling_dtype, shape) or function
            fills = [random_tensors.RandomFill(sampler, sampling_dtype, shape)]
            self._cached_fills[dtype, shape] = fills
        sequence = random_tensors.FillSequence(derive_seed(seed.get_value(), name), fills)
        return cast_lazy_tensor(random_tensors.SeededRandomTensor(sequence), dtype, name)

    def _choose_sampling_dtype(self, name: str, dtype: DType, shape: Shape) -> DType:
        """Return the dtype in which to sample the tensor `name`. Raise if the scheme cannot fill that tensor."""
        if not dtype.is_inexact:
            raise SurgeryError(
                f"{escape_control_characters(name)} is {dtype}, which {self.text} cannot fill.",
                "Specify a constant for this tensor instead.",
            )
        # Sample in fp32 where torch cannot use the dtype: it has no random fp8, and no QR in half precision.
        min_bits = 32 if self.name == "orthogonal" else 16
        sampling_dtype = FLOAT32 if dtype.bits < min_bits else dtype
        trial_shape = tuple(min(size, _MAX_TRIAL_SIZE) for size in shape)
        if self.name == "dirac":  # its groups must divide the first size
            trial_shape = (*shape[:1], *(min(size, 1) for size in shape[1:]))
        problem = self._cached_failure_reason(sampling_dtype, trial_shape)
        if problem:
            raise SurgeryError(
                f"{self.text} cannot fill {escape_control_characters(name)}, which is {dtype} {shape}: {problem}."
            )
        return sampling_dtype

    def _generate_non_elementwise_values(self, dtype: DType, shape: Shape, seed: int) -> LazyTensor:
        if (
            self.name in _NON_ELEMENTWISE_FUNCTIONS
            or math.prod(shape) < 2 * random_tensors.SeededRandomTensor.read_unit
        ):
            return FullyComputedTensor(dtype, shape, [], lambda: to_array(self._sample_tensor(dtype, shape, seed)))
        return _build_identity_tensor(dtype, shape, self.arguments.get("groups", 1))

    def _find_failure_reason(self, dtype: DType, shape: Shape) -> str | None:
        """Run the scheme on a small tensor, and return the reason why it fails, or None if it succeeds."""
        if 0 in shape:
            return None
        try:
            sample = self._sample_tensor(dtype, shape, 0)
        except (RuntimeError, ValueError, TypeError, AssertionError, ZeroDivisionError) as error:
            return str(error).partition("\n")[0].rstrip(".")
        # A large tensor contains more extreme values than this small sample.
        tail_width = 0 if self.name == "trunc_normal" else _MAX_STANDARD_DEVIATIONS * self.arguments.get("std", 0)
        max_magnitude = abs(self.arguments.get("mean", 0)) + tail_width
        return None if sample.isfinite().all() and max_magnitude <= dtype.range[1] else "its values would overflow"

    def _sample_tensor(self, dtype: DType, shape: Shape, seed: int) -> torch.Tensor:
        tensor = allocate_scratch_tensor(dtype, shape)
        generator = {"generator": torch.Generator().manual_seed(seed)} if self.is_random else {}
        if self.name not in _NON_ELEMENTWISE_FUNCTIONS:
            self.function(tensor, **self.arguments, **generator)
            return tensor
        # `orthogonal_` rounds differently on several cores, and `sparse_` also samples from the global generator.
        global_generator = torch.Generator().manual_seed(derive_seed(seed, _GLOBAL_GENERATOR_SEED_KEY))
        with use_cpu_as_default_device(), use_single_thread(), PrivateGeneratorMode(global_generator):
            self.function(tensor, **self.arguments, **generator)
        return tensor


def _build_identity_tensor(dtype: DType, shape: Shape, groups: int) -> LazyTensor:
    """Return the result of `eye_` or `dirac_`: within each group, output i copies input i at the kernel's centre."""
    outputs_per_group = shape[0] // groups

    def compute_block(offsets: Shape, sizes: Shape) -> Array:
        row, column, *kernel = np.ogrid[build_block_slices(offsets, sizes)]
        is_one = (row % outputs_per_group == column) & (column < outputs_per_group)
        for index, size in zip(kernel, shape[2:], strict=True):
            is_one = is_one & (index == size // 2)
        return np.asarray(is_one.astype(dtype.numpy))

    return ComputedTensor(dtype, shape, [], compute_block)
