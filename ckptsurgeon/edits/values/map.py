"""The map command, which applies a user's function to each selected tensor.

The function is first traced on a meta tensor, which yields the result's shape and dtype without reading data. If that
succeeds, the function runs whenever the result is read, provided that its trace is unchanged. Otherwise it runs
immediately, and the result is stored in a temporary file. The same applies to a function that samples random numbers,
since those depend on the order of the calls.
"""

import dis
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from types import CellType, FunctionType
from typing import NamedTuple

import torch

from ckptsurgeon.contents.changes import Modified, TensorChange, ValueChange
from ckptsurgeon.contents.index import Index
from ckptsurgeon.devices.torch_bridge import (
    DTYPES_BY_TORCH_DTYPE,
    TorchTensor,
    is_dense_tensor,
    to_array,
    to_byte_array,
    to_torch_dtype,
)
from ckptsurgeon.devices.write_executor import materialize_tensor
from ckptsurgeon.edits.selection import select_plain_tensors
from ckptsurgeon.errors import SurgeryError, escape_control_characters, translate_os_errors
from ckptsurgeon.libraries import torch_private
from ckptsurgeon.names.selectors import Selection
from ckptsurgeon.numerics.casting import build_constant_tensor
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.checksums import compute_chunk_crc, validate_readable
from ckptsurgeon.tensors.dtypes import DType
from ckptsurgeon.tensors.lazy import LazyTensor, Shape
from ckptsurgeon.tensors.read_cache import FullyComputedTensor
from ckptsurgeon.tensors.staging import TemporaryFile

type TensorFunction = Callable[[torch.Tensor], torch.Tensor]


def map_tensors(index: Index, selection: Selection, function: TensorFunction) -> Index:
    """Replace each tensor in `selection` with the result of `function`.

    A result's relation to its input is unknown, so its optimizer state is reset, in the result's shape.
    """
    if not callable(function):
        raise SurgeryError(f"map requires a function of one tensor, not {type(function).__name__}.")
    selected = select_plain_tensors(index, selection)
    mapper = _Mapper(_freeze_outer_variables(function))
    ties = index.find_ties(selected)
    inputs = {name: index.tensors[name].data for name in map(ties.get_first_name, selected)}
    results = {name: mapper.map_tensor(name, data) for name, data in inputs.items()}
    index = index.with_exclusions(selection, changes_values=True).with_exclusions(selection, changes_values=False)
    index = index.with_data(results, ValueChange.REPLACED)
    return _record_shape_and_dtype_changes(index, inputs, results)


def _record_shape_and_dtype_changes(
    index: Index, inputs: Mapping[str, LazyTensor], results: Mapping[str, LazyTensor]
) -> Index:
    """Add the change records from which new shapes and dtypes are propagated to the optimizers and the config."""
    ties = index.find_ties(results)
    shape_steps: dict[str, TensorChange] = {}
    dtype_steps: dict[str, TensorChange] = {}
    for name, data in results.items():
        if data.shape != inputs[name].shape:
            shape_steps |= dict.fromkeys(ties.get_group(name), partial(_create_zeros, data.shape))
        if data.dtype is not inputs[name].dtype:
            dtype_steps |= dict.fromkeys(ties.get_group(name), ValueChange.CAST)
    return index.with_changes(Modified(shape_steps), Modified(dtype_steps))


def _create_zeros(shape: Shape, name: str, inputs: Sequence[LazyTensor]) -> LazyTensor:
    return build_constant_tensor(0, inputs[0].dtype, shape, name)


class _MetaTrace(NamedTuple):
    """The result of calling the function on a meta tensor, and the operations that it ran."""

    dtype: DType
    shape: Shape
    operations: Sequence[object]


def _fingerprint_argument(argument: object) -> object:
    """Return a value that changes whenever `argument` does."""
    if not isinstance(argument, torch.Tensor):
        return repr(argument)
    return argument.shape, None if argument.is_meta else compute_chunk_crc(to_byte_array(argument))


class _Mapper:
    """Applies the user's function to lazy tensors, one call at a time."""

    def __init__(self, function: TensorFunction) -> None:
        self._function = function
        self._lock = threading.Lock()

    def map_tensor(self, name: str, data: LazyTensor) -> LazyTensor:
        trace = self._trace_function(data)
        if trace is None:
            validate_readable([data])
            with translate_os_errors(f"store the result for {escape_control_characters(name)} in a temporary file"):
                return self._file.append(TorchTensor(self._call_function(name, data)))

        def compute_result() -> Array:
            with self._lock:
                result = self._call_function(name, data) if self._trace_function(data) == trace else None
            if result is None or (DTYPES_BY_TORCH_DTYPE[result.dtype], result.shape) != (trace.dtype, trace.shape):
                raise SurgeryError(
                    f"The function passed to map now runs different operations on {escape_control_characters(name)} "
                    "than when map was called.",
                    "It runs when its result is read, so bind the values that it uses, as with functools.partial.",
                )
            return to_array(result)

        return FullyComputedTensor(trace.dtype, trace.shape, [data], compute_result)

    @cached_property
    def _file(self) -> TemporaryFile:
        return TemporaryFile()

    def _trace_function(self, data: LazyTensor) -> _MetaTrace | None:
        """Trace the function on a meta tensor with the dtype and shape of `data`.

        Returns None if the function needs real values, returns a non-meta tensor, or samples random numbers.
        """
        dtype = to_torch_dtype(data.dtype)
        # Inference mode records other operations for the same code, and may be enabled for only one of two traces.
        with suppress(Exception), torch.inference_mode(False), torch.no_grad():
            meta_input = torch.empty(data.shape, dtype=dtype, device="meta")
            with torch_private.record_operations() as operations:
                result = self._function(meta_input)
            is_random = any(torch_private.is_random_operation(operation) for operation, _ in operations)
            if result.is_meta and is_dense_tensor(result) and not is_random:
                calls = [
                    (operation, list(map(_fingerprint_argument, arguments))) for operation, arguments in operations
                ]
                return _MetaTrace(DTYPES_BY_TORCH_DTYPE[result.dtype], tuple(result.shape), calls)
        return None

    def _call_function(self, name: str, data: LazyTensor) -> torch.Tensor:
        with torch.inference_mode(False), torch.no_grad():
            tensor = materialize_tensor(data)
            try:
                result = self._function(tensor)
            except Exception as error:
                raise SurgeryError(
                    f"The function passed to map failed on {escape_control_characters(name)}: {error!r}"
                ) from error
        if not isinstance(result, torch.Tensor) or not is_dense_tensor(result) or result.is_meta:
            raise SurgeryError(
                "The function passed to map must return a plain tensor, "
                f"but for {escape_control_characters(name)} it returned "
                f"{_describe_result(result)}."
            )
        return result


def _describe_result(result: object) -> str:
    if not isinstance(result, torch.Tensor):
        return type(result).__name__
    return f"a {type(result).__name__} with dtype {result.dtype} and layout {result.layout} on {result.device}"


def _freeze_outer_variables(function: TensorFunction) -> TensorFunction:
    """Return a copy of `function` that is bound to the current values of the closure and global variables it reads.

    It runs later, when `lambda tensor: tensor * decay**layer` would see the last `layer` of the user's loop.
    """
    if not isinstance(function, FunctionType):
        return function
    instructions = list(dis.get_instructions(function))
    assigned_variables = {instruction.argval for instruction in instructions if instruction.opname == "STORE_DEREF"}
    cells = list(function.__closure__ or ())
    for cell_index, variable in enumerate(function.__code__.co_freevars):
        if variable not in assigned_variables:
            with suppress(ValueError):  # the variable is still unbound
                cells[cell_index] = CellType(cells[cell_index].cell_contents)
    writes_globals = any(instruction.opname == "STORE_GLOBAL" for instruction in instructions)
    scope = function.__globals__ if writes_globals else dict(function.__globals__)
    return FunctionType(function.__code__, scope, None, function.__defaults__, tuple(cells), function.__kwdefaults__)
