"""Lazy tensors of random values, which are sampled only when they are read, or directly into their destination.

On the CPU, `uniform_` and `normal_` consume their generator in the order of the elements. So each chunk can be sampled
separately, from the generator state after the previous chunk, with exactly the values of one call on the whole tensor.
`trunc_normal_` resamples the whole tensor in rounds until each element is in range, so a chunk needs a state per round.
"""

import math
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch

from ckptsurgeon.devices.device_transfer import DEVICE_CHUNK_ELEMENTS, concatenate_flat_tensors
from ckptsurgeon.devices.torch_bridge import (
    BASE_TENSOR_TYPES,
    DTYPES_BY_TORCH_DTYPE,
    allocate_scratch_tensor,
    to_array,
    to_torch_dtype,
)
from ckptsurgeon.libraries.torch_private import use_single_thread
from ckptsurgeon.numerics.slice_replacement import SliceReplacementTensor
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.lazy import LOCAL_GAP_ELEMENTS, LazyTensor, Shape

_PERMANENT_STATE_INTERVAL = 16  # the generator state (2.5 kB) before every 16th step is never evicted
_MAX_RECENT_STATES = 256  # the number of other generator states that are cached

type FillFunction = Callable[..., object]
"""Called as `function(tensor, generator=...)`. It must treat the elements independently of the tensor's shape."""


@dataclass(frozen=True, slots=True)
class SamplingCall:
    """One call of `uniform_` or `normal_`."""

    method: Callable[..., object]
    arguments: tuple[float, ...]

    def __call__(self, tensor: torch.Tensor, generator: torch.Generator) -> None:
        self.method(tensor, *self.arguments, generator=generator)

    def validate_arguments(self, dtype: DType) -> None:
        """Raise the error that torch would raise, as for a negative `std` or a `dtype` that it cannot sample."""
        self(torch.empty(1, dtype=to_torch_dtype(dtype), device="cpu"), torch.Generator())


class _SamplingProxy(torch.Tensor):
    """A tensor that intercepts sampling. Its `generator` argument is a callback, which receives each `SamplingCall`."""

    def uniform_(self, *arguments: float, generator: Any) -> Any:  # type: ignore[override]
        generator(SamplingCall(torch.Tensor.uniform_, arguments), self)
        return self

    def normal_(self, *arguments: float, generator: Any) -> Any:  # type: ignore[override]
        generator(SamplingCall(torch.Tensor.normal_, arguments), self)
        return self


def trace_sampling_call(function: Callable[..., object], dtype: DType, shape: Shape) -> SamplingCall | None:
    """Return the one sampling call that a `torch.nn.init` function makes on a tensor of `dtype` and `shape`.

    Returns None if it makes no single call, as when it depends on the sampled values.
    """
    calls: list[SamplingCall] = []
    proxy = torch.empty(shape, dtype=to_torch_dtype(dtype), device="meta").as_subclass(_SamplingProxy)
    function(proxy, generator=lambda call, _: calls.append(call))
    return calls[0] if len(calls) == 1 else None


class RandomFill(NamedTuple):
    """A random fill of one whole tensor."""

    function: FillFunction
    dtype: DType
    shape: Shape


class FillSequence:
    """Random fills that consume one seeded generator in order. Each but the last must be a single `SamplingCall`."""

    # Whether to save the final generator state, for other code that continues sampling from it.
    saves_final_state = False

    def __init__(self, seed: int, fills: Sequence[RandomFill]) -> None:
        self.seed = seed
        self.fills = fills
        self._states: dict[int, torch.Generator] = {}  # by the index of the fill that starts from the state

    def create_generator(self, index: int) -> torch.Generator:
        """Return a new generator for the fill at `index`. Earlier fills not yet sampled are sampled and discarded."""
        start = index
        while start and start not in self._states:
            start -= 1
        generator = self._states[start].clone_state() if start else torch.Generator().manual_seed(self.seed)
        for skipped_index in range(start, index):
            skipped = SeededRandomTensor(self, skipped_index)
            for chunk_index in range(skipped.chunk_count):
                self.fills[skipped_index].function(skipped.allocate_chunk(chunk_index), generator=generator)
            self._states[skipped_index + 1] = generator.clone_state()
        return generator

    def save_state_after(self, index: int, generator: torch.Generator) -> None:
        """Take ownership of the `generator` that the fill at `index` has consumed, if it is needed later."""
        if index + 1 < len(self.fills) or self.saves_final_state:
            self._states[index + 1] = generator


class RandomTensor(LazyTensor):
    """The fill at `fill_index` of `sequence`, sampled in chunks of `read_unit` elements.

    The last chunk includes the remainder, since `normal_` uses another algorithm for a few elements.
    """

    is_serial = True
    is_always_readable = True
    uses_sequence_generator = False  # whether it consumes the CPU generator that the fills of its sequence share
    device = torch.device("cpu")
    is_on_host = True
    chunk_count = 1
    _last_chunk: tuple[int, torch.Tensor] | None = None  # the index and the values of the last sampled chunk
    _lock: AbstractContextManager[object] = nullcontext()

    def __init__(self, sequence: FillSequence, fill_index: int = 0) -> None:
        self.sequence = sequence
        self.fill_index = fill_index
        self._fill_function, self.dtype, self.shape = sequence.fills[fill_index]
        self.size = math.prod(self.shape)
        if self.size > LOCAL_GAP_ELEMENTS:  # a smaller tensor is resampled for each read
            self.chunk_count = self.size // self.read_unit or 1
            self.has_cache = True
            self._lock = threading.Lock()

    def can_fill(self, tensor: torch.Tensor) -> bool:
        """Return whether `fill_tensor` can sample directly into `tensor`, which has this tensor's shape."""
        is_on_same_device = tensor.is_cpu if self.is_on_host else tensor.device == self.device
        return (
            is_on_same_device
            and type(tensor) in BASE_TENSOR_TYPES
            and DTYPES_BY_TORCH_DTYPE[tensor.dtype] is self.dtype
            and tensor.is_contiguous()
        )

    @abstractmethod
    def fill_tensor(self, tensor: torch.Tensor) -> None:
        """Sample all values into a `tensor` for which `can_fill` is true."""

    @abstractmethod
    def _sample_chunk(self, chunk_index: int, out: torch.Tensor) -> None: ...

    def _fill_in_chunks(self, tensor: torch.Tensor) -> None:
        split_points = range(self.read_unit, self.chunk_count * self.read_unit, self.read_unit)
        for chunk_index, chunk in enumerate(tensor.view(-1).tensor_split(list(split_points))):
            self._sample_chunk(chunk_index, chunk)

    def allocate_chunk(self, chunk_index: int) -> torch.Tensor:
        size = self.read_unit if chunk_index < self.chunk_count - 1 else self.size - chunk_index * self.read_unit
        if self.is_on_host:
            return allocate_scratch_tensor(self.dtype, (size,))
        return torch.empty(size, dtype=to_torch_dtype(self.dtype), device=self.device)

    def read_on_device(self, start: int, stop: int) -> torch.Tensor:
        """Return elements `start:stop` as a flat torch tensor on `device`."""
        first_chunk = min(start // self.read_unit, self.chunk_count - 1)
        last_chunk = min(max(start, stop - 1) // self.read_unit, self.chunk_count - 1)
        with self._lock:
            chunks = [self._get_chunk(chunk_index) for chunk_index in range(first_chunk, last_chunk + 1)]
        values = chunks[0] if len(chunks) == 1 else concatenate_flat_tensors(chunks)
        offset = first_chunk * self.read_unit
        return values[start - offset : stop - offset]

    def read(self, start: int, stop: int) -> Array:
        return to_array(self.read_on_device(start, stop))

    def _get_chunk(self, chunk_index: int) -> torch.Tensor:
        cached = self._last_chunk  # read once, since another thread may call `release`
        if cached and cached[0] == chunk_index:
            return cached[1]
        chunk = self.allocate_chunk(chunk_index)
        self._sample_chunk(chunk_index, chunk)
        self._last_chunk = (chunk_index, chunk) if self.has_cache else None
        return chunk

    def release(self) -> None:
        self._last_chunk = None


class SeededRandomTensor(RandomTensor):
    """A random tensor with exactly the values of one call of the fill function on a full CPU tensor."""

    read_unit = 1 << 18  # a multiple of the 16 elements that `normal_` generates at a time
    uses_sequence_generator = True
    _sampler: _ChunkSampler | None = None

    def fill_tensor(self, tensor: torch.Tensor) -> None:
        if self.chunk_count > 1 and type(self._fill_function) is not SamplingCall:
            # A single call would allocate full-size temporaries.
            with self._lock:
                self._fill_in_chunks(tensor)
            return
        generator = self.sequence.create_generator(self.fill_index)
        self._fill_function(tensor, generator=generator)
        self.sequence.save_state_after(self.fill_index, generator)

    def _sample_chunk(self, chunk_index: int, out: torch.Tensor) -> None:
        if self.chunk_count == 1:
            self.fill_tensor(out)
            return
        sampler = self._sampler or _ChunkSampler(self.sequence.create_generator(self.fill_index), self.chunk_count)
        self._sampler = sampler
        round_indices = count()

        def sample_round(call: SamplingCall, tensor: torch.Tensor) -> torch.Generator:
            return sampler.sample_step(call, next(round_indices), chunk_index, tensor, self.allocate_chunk)

        if type(self._fill_function) is SamplingCall:
            generator = sample_round(self._fill_function, out)
            if chunk_index == self.chunk_count - 1:
                self.sequence.save_state_after(self.fill_index, generator)
        else:
            with use_single_thread():  # a chunk is too small to benefit from torch's threads
                self._fill_function(out.as_subclass(_SamplingProxy), generator=sample_round)

    def release(self) -> None:
        self._last_chunk = None
        self._sampler = None


class _ChunkSampler:
    """Samples the steps of a fill in any order, from cached generator states. A step is one chunk in one round."""

    def __init__(self, initial_state: torch.Generator, chunk_count: int) -> None:
        self._states = {0: initial_state}  # by the step that starts from the state
        self._chunk_count = chunk_count
        self._calls_by_round: list[SamplingCall] = []
        self._recent_steps: deque[int] = deque()

    def sample_step(
        self,
        call: SamplingCall,
        round_index: int,
        chunk_index: int,
        out: torch.Tensor,
        allocate_chunk: Callable[[int], torch.Tensor],
    ) -> torch.Generator:
        """Sample one step into `out`, and return the generator state after it.

        The steps between the nearest cached state and this one are sampled into buffers from `allocate_chunk`.
        """
        if round_index == len(self._calls_by_round):
            self._calls_by_round.append(call)
        target_step = round_index * self._chunk_count + chunk_index
        cached_step = next(step for step in range(target_step, -1, -1) if step in self._states)
        generator = self._states[cached_step].clone_state()
        for step in range(cached_step, target_step + 1):
            step_round, step_chunk = divmod(step, self._chunk_count)
            self._calls_by_round[step_round](out if step == target_step else allocate_chunk(step_chunk), generator)
            self._cache_state(step + 1, generator)
        return generator

    def _cache_state(self, step: int, generator: torch.Generator) -> None:
        if step in self._states:
            return
        self._states[step] = generator.clone_state()
        if step % _PERMANENT_STATE_INTERVAL:
            self._recent_steps.append(step)
            if len(self._recent_steps) > _MAX_RECENT_STATES:
                del self._states[self._recent_steps.popleft()]


class DeviceRandomTensor(RandomTensor):
    """A random tensor sampled by a generator of `device`, with one seed per chunk. Its values differ from the CPU's."""

    read_unit = DEVICE_CHUNK_ELEMENTS

    def __init__(self, sequence: FillSequence, fill_index: int, device: torch.device) -> None:
        super().__init__(sequence, fill_index)
        self.device = device
        self.is_on_host = device.type == "cpu"

    def fill_tensor(self, tensor: torch.Tensor) -> None:
        self._fill_in_chunks(tensor)

    def _sample_chunk(self, chunk_index: int, out: torch.Tensor) -> None:
        seed = hash((self.sequence.seed, self.fill_index, chunk_index))  # a hash of integers is equal in every process
        self._fill_function(out, generator=torch.Generator(self.device).manual_seed(seed))


def replace_random_tensor(data: LazyTensor, replace: Callable[[RandomTensor], RandomTensor]) -> LazyTensor:
    """Return `data` with `replace` applied to its `RandomTensor`, or `data` unchanged if it contains none."""
    match data:
        case RandomTensor():
            return replace(data)
        case SliceReplacementTensor():  # such as an embedding with a padding row
            return SliceReplacementTensor(
                replace_random_tensor(data.current, replace), data.new, data.dim, data.mask, data.name
            )
    return data
