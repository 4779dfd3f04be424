"""Records the simple fills of init code as lazy tensors, instead of running them.

Nearly all init code samples a whole tensor with `uniform_` or `normal_`, or sets it to a constant. A recorded fill that
later code overwrites is never run, and the others are run in parallel, directly into the model's tensors.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from ckptsurgeon.devices.random_tensors import (
    FillSequence,
    RandomFill,
    RandomTensor,
    SamplingCall,
    SeededRandomTensor,
    trace_sampling_call,
)
from ckptsurgeon.devices.torch_bridge import DTYPES_BY_TORCH_DTYPE, to_array
from ckptsurgeon.devices.write_executor import write_tensors
from ckptsurgeon.init.seeds import derive_seed
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.model.random_generators import GeneratorGetter
from ckptsurgeon.numerics.casting import ConstantTensor
from ckptsurgeon.numerics.slice_replacement import SliceReplacementTensor
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.lazy import LazyTensor, Shape

# Functions that neither read nor write a tensor's elements, and use no generator.
_METADATA_FUNCTIONS = {
    "__get__", "__hash__", "__len__", "size", "dim", "ndimension", "numel", "nelement", "stride", "is_contiguous",
    "is_floating_point", "is_complex", "requires_grad_", "detach", "_set_grad_enabled",
}  # fmt: skip
# The sampling methods, each with the names and the defaults of its arguments
_SAMPLING_METHODS = {torch.Tensor.uniform_: {"from": 0.0, "to": 1.0}, torch.Tensor.normal_: {"mean": 0.0, "std": 1.0}}
_CONSTANT_METHODS = (torch.Tensor.fill_, torch.Tensor.zero_)
# A `TorchFunctionMode` sees these functions of `torch.nn.init`. For the others, it sees the methods that they call.
_INIT_FUNCTIONS = ("uniform_", "normal_", "kaiming_uniform_")
_RECORDED_FILL_SEED_KEY = "recorded"  # hashed into seeds: changing it changes seeded values


def is_metadata_call(name: str, args: Sequence[Any]) -> bool:
    """Whether the torch function `name` accesses no elements. It may create a view."""
    return name in _METADATA_FUNCTIONS or (name == "__getitem__" and type(args[1]) in (int, slice))


class DeferredFills[Key]:
    """The recorded fills of one call of init code.

    Args:
        seed: The seed of the generator at the start of the call.
        find_base: Returns the key and the base tensor of a view, or None for an unknown tensor.
    """

    def __init__(self, seed: int, find_base: Callable[[torch.Tensor], tuple[Key, torch.Tensor] | None]) -> None:
        self.random_fills: list[RandomFill] = []
        self.sequence = FillSequence(seed, self.random_fills)
        self.values: dict[Key, LazyTensor] = {}
        self._find_base = find_base
        self._tensors: dict[Key, torch.Tensor] = {}

    def record_call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor | None:
        """Record a torch call, and return its result. Return None if it is not a simple fill, or if it would fail."""
        kwargs = {key: value for key, value in kwargs.items() if key != "generator" or value is not None}
        tensor, *args = args or [kwargs.pop("tensor", None)]
        if not isinstance(tensor, torch.Tensor) or not all(map(_is_plain_argument, (*args, *kwargs.values()))):
            return None
        match = self._find_base(tensor)
        if match is None:
            return None
        key, base = match
        if not _is_contiguous_view(tensor, base):
            return None
        try:
            data = self._build_fill_result(func, tensor, args, kwargs, key, base)
        except RuntimeError, TypeError, ValueError, OverflowError:
            return None  # the real call will raise the error
        if data is None:
            return None
        self.values[key] = data
        self._tensors[key] = base
        return tensor

    def flush(self) -> None:
        """Run the recorded fills."""
        self.sequence.saves_final_state = True
        write_tensors((self._tensors[key], data) for key, data in self.values.items())
        self.values.clear()

    def _build_fill_result(
        self,
        func: Any,
        view: torch.Tensor,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        key: Key,
        base: torch.Tensor,
    ) -> LazyTensor | None:
        """Return the values of `base` after `func(view, *args, **kwargs)`, or None if that cannot be recorded."""
        dtype = DTYPES_BY_TORCH_DTYPE[base.dtype]
        shape = tuple(base.shape)
        covers_base = view.numel() == base.numel()
        init_name = func.__name__ if getattr(func, "__module__", None) == "torch.nn.init" else None
        if func in _CONSTANT_METHODS or init_name == "constant_":
            element = func(torch.empty((), dtype=view.dtype, device="cpu"), *args, **kwargs)
            data = ConstantTensor(dtype, shape, to_array(element))
            return data if covers_base else self._replace_rows(key, data, view)
        if covers_base and func in _SAMPLING_METHODS:
            return self._add_random_fill(_get_method_sampler(func, args, kwargs), dtype, shape)
        if covers_base and init_name in _INIT_FUNCTIONS and not args:
            return self._add_random_fill(_get_function_sampler(func, dtype, tuple(view.shape), **kwargs), dtype, shape)
        return None

    def _add_random_fill(self, sampler: SamplingCall | None, dtype: DType, shape: Shape) -> RandomTensor | None:
        if sampler is None:
            return None
        sampler.validate_arguments(dtype)
        self.random_fills.append(RandomFill(sampler, dtype, shape))
        return SeededRandomTensor(self.sequence, len(self.random_fills) - 1)

    def _replace_rows(self, key: Key, data: LazyTensor, view: torch.Tensor) -> LazyTensor | None:
        """Return the recorded values of `key` with `data` in the rows of `view`, such as an embedding's padding."""
        current = self.values.get(key)
        row_size = data.size // data.shape[0]
        start = int(view.storage_offset())
        size = view.numel()
        if current is None or type(current) is SliceReplacementTensor or start % row_size or size % row_size:
            return None
        mask = np.zeros(data.shape[0], bool)
        mask[start // row_size : (start + size) // row_size] = True
        return SliceReplacementTensor(current, data, 0, mask, "")


class FillRecorder:
    """Records the leading fills of arbitrary init code, and runs them as soon as the code does anything else.

    After each recorded random fill, the generator receives a marker seed that identifies that state. So code that saves
    and restores the generator's state, or seeds it, still gets the same numbers as without recording.
    """

    def __init__(self, fills: DeferredFills[Any], get_generator: GeneratorGetter, *, is_recording: bool) -> None:
        self.fills = fills
        self.get_generator = get_generator
        self.is_recording = is_recording  # until a call accesses elements and cannot be recorded
        self.has_missed_write = False  # no mode sees a write by TorchScript or on another thread
        self._view_versions: list[tuple[torch.Tensor, int | None]] = []
        self._expected_seed = fills.sequence.seed
        self._fill_counts_by_seed: dict[int, int] = {}

    def record_call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor | None:
        if not self.is_recording:
            return None
        generator = self.get_generator()
        if generator.initial_seed() != self._expected_seed:
            return None
        fill_count = len(self.fills.random_fills)
        result = self.fills.record_call(func, args, kwargs)
        if len(self.fills.random_fills) > fill_count:
            self._expected_seed = derive_seed(self._expected_seed, _RECORDED_FILL_SEED_KEY)
            self._fill_counts_by_seed[self._expected_seed] = fill_count + 1
            generator.manual_seed(self._expected_seed)
        return result

    def track_view(self, view: object) -> None:
        """Record the version of a view that the code obtained. A view from `.data` has its own version counter."""
        if self.is_recording and isinstance(view, torch.Tensor):
            self._view_versions.append((view, torch_private.get_version_counter(view)))

    def detect_missed_writes(self) -> None:
        if self.is_recording and self.fills.values:
            self.has_missed_write = any(
                torch_private.get_version_counter(view) != version for view, version in self._view_versions
            )

    def flush(self) -> None:
        """Run the recorded fills and stop recording. Replace a marker seed by the generator state that it marks."""
        if self.is_recording:
            self.detect_missed_writes()
            self.is_recording = False
            self.fills.flush()
        if self._fill_counts_by_seed:
            generator = self.get_generator()
            fill_count = self._fill_counts_by_seed.get(generator.initial_seed())
            if fill_count:
                generator.set_state(self.fills.sequence.create_generator(fill_count).get_state())


def _is_plain_argument(argument: object) -> bool:
    return type(argument) in (int, bool, str) or (isinstance(argument, float) and math.isfinite(argument))


def _is_contiguous_view(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether `view` is a non-empty, contiguous range of the elements of `base`, in a dtype that can be computed."""
    is_contiguous = view.numel() > 0 and view.is_contiguous() and not view.is_conj() and not view.is_neg()
    return is_contiguous and view.dtype is base.dtype and DTYPES_BY_TORCH_DTYPE[view.dtype].kind != "opaque"


@lru_cache(maxsize=1024, typed=True)
def _get_function_sampler(function: Any, dtype: DType, shape: Shape, **arguments: Any) -> SamplingCall | None:
    return trace_sampling_call(partial(function, **arguments), dtype, shape)


def _get_method_sampler(method: Any, args: Sequence[float], kwargs: Mapping[str, float]) -> SamplingCall | None:
    """Return the call of `method` with all arguments positional, or None if a key of `kwargs` is invalid."""
    defaults = dict(list(_SAMPLING_METHODS[method].items())[len(args) :])
    if not defaults.keys() >= kwargs.keys():
        return None
    remaining_arguments = {**defaults, **kwargs}
    return SamplingCall(method, (*args, *remaining_arguments.values()))
