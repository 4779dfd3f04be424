"""Records a forward pass as a fixed-size sketch of each submodule's output, so memory is independent of the batch."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptsurgeon.devices.torch_bridge import get_local_shard, is_distributed_tensor
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.model.forward_passes import ExampleInputs, flatten_outputs, isolate_forward_pass, run_forward
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.tensors.lazy import Shape

_SKETCH_SIZE = 2039  # a prime, so that the elements of one channel spread over all buckets
_CHUNK_SIZE = 512 * _SKETCH_SIZE
_MASK_THRESHOLD = -1e8  # lower values are additive masks, which would dominate a norm


class Sketch(NamedTuple):
    """A random linear projection of a tensor, which preserves L2 distances to a few percent."""

    shape: Shape
    values: torch.Tensor  # the projection of the finite elements
    special_values: torch.Tensor | None  # the projection of a code for each NaN, infinity or mask value, if any
    norm: float  # of `values`

    def estimate_distance(self, other: Sketch) -> float:
        """Return `|other - self| / |self|`, or infinity if the shapes or the non-finite elements differ."""
        if self.shape != other.shape or not _are_equal(self.special_values, other.special_values):
            return math.inf
        difference = float(torch.dist(self.values, other.values))
        if not difference:
            return 0.0
        return difference / self.norm if self.norm else math.inf


def _are_equal(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.allclose(first, second, rtol=1e-3, atol=1e-3)


def sketch_tensor(tensor: torch.Tensor) -> Sketch:
    """Cut `tensor` into rows of `_SKETCH_SIZE` elements, and sum them with fixed random coefficients near 1 or -1."""
    flat = tensor.reshape(-1)
    offsets = torch.rand(len(flat) // _SKETCH_SIZE + 1, generator=torch.Generator().manual_seed(0), device="cpu") - 0.5
    coefficients = offsets.sign() + offsets / 10  # unequal magnitudes keep equal changes in two rows from cancelling
    values = torch.zeros(_SKETCH_SIZE, dtype=torch.float64, device="cpu")
    special_values = torch.zeros_like(values)
    threshold = max(_MASK_THRESHOLD, torch.finfo(flat.dtype).min) if flat.is_floating_point() else -math.inf
    for start in range(0, len(flat), _CHUNK_SIZE):
        chunk = flat[start : start + _CHUNK_SIZE]
        elements = chunk if chunk.dtype is torch.float64 else chunk.float()
        weights = coefficients[start // _SKETCH_SIZE :]
        minimum, maximum = elements.aminmax()
        if not threshold < float(minimum) <= float(maximum) < math.inf:
            codes = 3 * elements.isnan() + 2 * elements.isposinf() + (elements <= threshold)
            special_values += _project_elements(codes.float(), weights)
            elements = elements.masked_fill(codes > 0, 0)
        values += _project_elements(elements, weights)
    return Sketch(tuple(tensor.shape), values, special_values if special_values.any() else None, float(values.norm()))


def _project_elements(elements: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return the sum of the rows of `elements`, each times one of the leading `weights`. The last row may be short."""
    row_count, remainder = divmod(len(elements), _SKETCH_SIZE)
    rows, last_row = elements.split([row_count * _SKETCH_SIZE, remainder])
    weights = weights[: row_count + 1].to(elements)
    total = elements.new_zeros(_SKETCH_SIZE)
    total[:remainder] = last_row * weights[-1]
    # Autocast does not lower the precision of an in-place product.
    return total.addmv_(rows.view(row_count, _SKETCH_SIZE).T, weights[:-1]).cpu()


class SketchedCall(NamedTuple):
    """One call of a submodule."""

    name: str
    occurrence: int  # the number of earlier calls of this submodule
    return_index: int  # its index in `ForwardRecord.calls`
    first_nested_index: int  # the index of the first call that returned inside it, or else its own
    sketches: dict[str, Sketch]  # by output path


@dataclass
class ForwardRecord:
    calls: list[SketchedCall] = field(default_factory=list)  # in the order in which they returned
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)  # the model's own, in full
    dtypes: set[torch.dtype] = field(default_factory=set)  # of all outputs, including those of submodules


def record_forward_pass(model: nn.Module, example_inputs: ExampleInputs, label: str) -> ForwardRecord:
    """Run `model` without side effects. `label` is its name in an error message."""
    recorder = _CallRecorder()
    names_by_module: dict[nn.Module, str] = {}
    for prefix, module in ModelView(model).modules.items():
        # TorchScript runs no hooks, and a parametrization returns a weight, not an activation.
        if prefix and not isinstance(module, torch.jit.ScriptModule) and ".parametrizations." not in f".{prefix}":
            names_by_module.setdefault(module, prefix[:-1])
    with isolate_forward_pass(model), ExitStack() as hooks:
        for module, name in names_by_module.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(recorder.start_call, name)))
            hooks.enter_context(module.register_forward_hook(partial(recorder.finish_call, name)))
        try:
            output = run_forward(model, example_inputs, label)
        except SurgeryError as error:
            raise SurgeryError(recorder.describe_running_call(label), str(error)) from error.__cause__
        # An output may alias a buffer, which is about to be restored.
        recorder.record.outputs = {path: tensor.clone() for path, tensor in _get_dense_outputs(output).items()}
    if not recorder.record.outputs:
        raise SurgeryError(
            f"The output of {label} on example_inputs is a {type(output).__name__}, which contains no tensors.",
            "Wrap the model in a module that returns a tensor, or a tuple or dict of tensors.",
        )
    recorder.record.dtypes.update(tensor.dtype for tensor in recorder.record.outputs.values())
    return recorder.record


class _CallRecorder:
    """The forward hooks. An output is sketched at once, since the next layer may overwrite it in place."""

    def __init__(self) -> None:
        self.record = ForwardRecord()
        self._running_calls: list[tuple[str, int]] = []  # the name and `first_nested_index` of each, outermost first
        self._call_counts = Counter[str]()

    def start_call(self, name: str, *_: Any) -> None:
        self._running_calls.append((name, len(self.record.calls)))

    def finish_call(self, name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        while self._running_calls[-1][0] != name:  # a nested call raised an exception that its caller handled
            self._running_calls.pop()
        _, first_nested_index = self._running_calls.pop()
        tensors = _get_dense_outputs(output)
        sketches = {path: sketch_tensor(tensor) for path, tensor in tensors.items()}
        self.record.dtypes.update(tensor.dtype for tensor in tensors.values())
        self.record.calls.append(
            SketchedCall(name, self._call_counts[name], len(self.record.calls), first_nested_index, sketches)
        )
        self._call_counts[name] += 1

    def describe_running_call(self, label: str) -> str:
        if not self._running_calls:
            return ""
        return f"{escape_control_characters(self._running_calls[-1][0])} of {label} cannot process its input."


def _get_dense_outputs(output: Any) -> dict[str, torch.Tensor]:
    return {path: _to_dense_real(tensor) for path, tensor in flatten_outputs(output).items()}


def _to_dense_real(tensor: torch.Tensor) -> torch.Tensor:
    if is_distributed_tensor(tensor):
        tensor, _ = get_local_shard(tensor)
    if tensor.is_nested:
        tensor = torch.nested.to_padded_tensor(tensor, 0.0)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    tensor = tensor.detach().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
