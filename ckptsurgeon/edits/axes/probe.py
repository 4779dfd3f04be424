"""A small model with random weights, on which an edit of an axis can be tried."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptsurgeon.contents.config.architecture import get_model_library
from ckptsurgeon.libraries import transformers_api
from ckptsurgeon.libraries.warning_suppression import suppress_library_warnings
from ckptsurgeon.names.layers import mask_numbers

_SEQUENCE_LENGTH = 16
_MAX_OUTPUT = 1e6  # a model may mask some logits with the lowest float

type ProbeWeights = Mapping[str, torch.Tensor]


class ProbeCall(NamedTuple):
    """A forward pass of the submodule at `path`."""

    path: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def with_token_ids(self, new_ids: torch.Tensor) -> ProbeCall:
        """Return this call with each token id replaced by its item of `new_ids`."""
        kwargs = {key: new_ids[value] if key.endswith("input_ids") else value for key, value in self.kwargs.items()}
        return self._replace(kwargs=kwargs)


class _UsageRecorder(torch.overrides.TorchFunctionMode):
    """Records the order in which the operations of a forward pass first read `tensors`."""

    def __init__(self, tensors: ProbeWeights) -> None:
        super().__init__()
        self._names_by_id: dict[int, list[str]] = {}
        for name, tensor in tensors.items():
            self._names_by_id.setdefault(id(tensor), []).append(name)
        self.used_names: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, (torch.Tensor, tuple)) and not isinstance(result, torch.Size):  # not a query of the dtype
            for argument in (*args, *(kwargs or {}).values()):
                for item in argument if isinstance(argument, (list, tuple)) else [argument]:
                    self.used_names += self._names_by_id.pop(id(item), ())
        return result


@contextmanager
def _isolate_library_call() -> Iterator[None]:
    """Run the block with a fixed seed and without gradients or warnings, and restore the random generator."""
    with suppress_library_warnings(), torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        yield


class Probe:
    """The model of `config` in float32 on the CPU."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        with _isolate_library_call():
            self._model = get_model_library(config).build_model(config).float().eval()
            transformers_api.select_static_shape_experts(self._model)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        state = self._model.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}

    def randomize_weights(self) -> None:
        """Replace the initial values. Constant ones, such as a gate of zero, would hide a wrong layout."""
        with _isolate_library_call():
            for tensor in self.tensors.values():
                if not tensor.is_floating_point():
                    continue
                if tensor.ndim < 2:
                    tensor.uniform_(0.25, 1.0)  # it may be a variance
                else:
                    fan_in = math.prod(tensor.shape[1:]) if tensor.ndim > 3 else tensor.shape[-1]
                    bound = math.sqrt(3 / max(fan_in, 1))
                    tensor.uniform_(-bound, bound)

    def compute_outputs(self, calls: Sequence[ProbeCall], weights: ProbeWeights) -> list[torch.Tensor]:
        """Copy `weights` into the model, and return the results of `calls`."""
        tensors = self.tensors
        with _isolate_library_call():
            for name, values in weights.items():
                tensors[name].copy_(values)
        return [output for call in calls for output in self._run_call(call)]

    def _run_call(self, call: ProbeCall) -> list[torch.Tensor]:
        module = self._model.get_submodule(call.path)
        with _isolate_library_call():
            result = module(*(argument.clone() for argument in call.args), **call.kwargs)
        if isinstance(result, Mapping):
            outputs = list(result.values())
        else:  # the later items of a layer's tuple are attention weights or router scores
            outputs = [result[0] if isinstance(result, (tuple, list)) else result]
        floats = [output for output in outputs if isinstance(output, torch.Tensor) and output.is_floating_point()]
        return [output.clamp(-_MAX_OUTPUT, _MAX_OUTPUT) for output in floats]

    def find_calls(self, names: Collection[str], token_ids: torch.Tensor) -> tuple[list[ProbeCall], list[str]]:
        """Find forward passes that read the tensors `names`: of the whole model, or else of its outermost modules.

        Args:
            names: The tensors to cover. Those that differ only in their numbers count as one.
            token_ids: The ids that an input may contain.

        Returns:
            The calls, and the masked names of the tensors that they read, in the order of their first use.
        """
        tensors = self.tensors
        calls = []
        used_patterns: dict[str, None] = {}
        for path, module in self._model.named_modules():
            prefix = f"{path}." if path else ""
            pending = [name for name in names if name.startswith(prefix) and mask_numbers(name) not in used_patterns]
            if not pending or (len(list(module.parameters())) <= 2 and not list(module.children())):
                continue
            for call in _iter_example_calls(path, module, token_ids):
                recorder = _UsageRecorder({name: tensors[name] for name in pending})
                if self._is_usable_call(call, recorder):
                    calls.append(call)
                    used_patterns |= dict.fromkeys(map(mask_numbers, recorder.used_names))
                    break
        return calls, list(used_patterns)

    def _is_usable_call(self, call: ProbeCall, recorder: _UsageRecorder) -> bool:
        with suppress(Exception), recorder:  # the inputs are guesses, and a model may raise anything
            outputs = self._run_call(call)
            return bool(recorder.used_names and outputs) and not any(output.isnan().any() for output in outputs)
        return False


def _iter_example_calls(path: str, module: nn.Module, token_ids: torch.Tensor) -> Iterator[ProbeCall]:
    generator = torch.Generator().manual_seed(0)
    if transformers_api.is_pretrained_model(module):
        with torch.device("cpu"):
            candidates = transformers_api.build_example_inputs(module)
        for inputs in candidates[-1:]:  # the last candidate has no labels
            kwargs = {key: _randomize_input(value, token_ids, generator) for key, value in inputs.items()}
            yield ProbeCall(path, (), kwargs)
        return
    # Any other module is tried on a sequence and on an image, as wide as one of its first weight's dimensions.
    first_weight = next((parameter for parameter in module.parameters() if parameter.ndim > 1), torch.empty(0))
    for width in first_weight.shape[1::-1]:
        for shape in ((1, _SEQUENCE_LENGTH, width), (1, width, _SEQUENCE_LENGTH, _SEQUENCE_LENGTH)):
            yield ProbeCall(path, (torch.randn(shape, generator=generator, device="cpu"),), {})


def _randomize_input(value: Any, token_ids: torch.Tensor, generator: torch.Generator) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_floating_point():
        return value.normal_(generator=generator)
    return token_ids[torch.randint(len(token_ids), (1, _SEQUENCE_LENGTH), generator=generator, device="cpu")]
