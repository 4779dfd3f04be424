"""Builds a model under a seed, and extracts the values of the selected tensors from it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ckptsurgeon.devices.torch_bridge import as_lazy_tensor
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option, is_command_line
from ckptsurgeon.init.constructors.inferred_factory import Factory, get_constructed_name
from ckptsurgeon.libraries import transformers_api
from ckptsurgeon.model import random_generators
from ckptsurgeon.model.structure.computed_weights import ComputedWeight, iter_computed_weights
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.names.folding import format_name_list, suggest_selector
from ckptsurgeon.tensors.lazy import LazyTensor

_MAX_LISTED_MISMATCHES = 3


class _SeededDeviceMode(TorchFunctionMode):
    """Passes a generator, seeded from the CPU generator, to each random call on an accelerator."""

    def __init__(self, generator: random_generators.GeneratorGetter) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        return func(*args, **random_generators.add_device_generator(name, args, kwargs or {}, self._generator))


@contextmanager
def seed_construction(seed: int, devices: set[torch.device]) -> Iterator[None]:
    """Run the block on the CPU, with torch's, NumPy's and Python's generators set to `seed`, then restore them."""
    seed %= 1 << 64  # as `torch.manual_seed` treats a negative one
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        random_generators.use_cpu_as_default_device(),
        random_generators.preserve_numpy_and_python_rng(),
        random_generators.fork_torch_rng(devices) as seeded,
        seeded(seed) as generator,
        _SeededDeviceMode(generator),
    ):
        random_generators.seed_numpy_and_python(seed)
        yield


def build_model(factory: Factory, seed: int, devices: set[torch.device]) -> nn.Module:
    """Call a user's `factory` under `seed`. The global generators, on `devices` too, are preserved."""
    label = "FACTORY" if is_command_line.get() else "factory"
    requirement = f"{label} is called without arguments, and must return a new nn.Module."
    if isinstance(factory, nn.Module) or not callable(factory):
        raise SurgeryError(f"{label} is a {type(factory).__name__}, not a function.", requirement)
    try:
        with seed_construction(seed, devices):
            model = factory()
    except Exception as error:
        raise SurgeryError(f"Cannot build the model: {label} raised {error!r}.", requirement) from error
    if not isinstance(model, nn.Module):
        raise SurgeryError(f"{label} returned a {type(model).__name__}, not an nn.Module.", requirement)
    return model


@dataclass
class ReferenceMatch:
    """The counterparts of selected tensors in a newly built model, by their names in the destination."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    mismatched: dict[str, str] = field(default_factory=dict)  # name -> a description of both shapes


class ReferenceModel:
    """A newly built model, as the source of initial values."""

    def __init__(self, model: nn.Module) -> None:
        self.view = ModelView(model)
        self.tensors = {**self.view.tensors, **self.view.non_persistent}
        self._computed = {weight.name: weight for weight in iter_computed_weights(self.view)}

    def _find_tensor(self, view: ModelView, name: str, prefix: str) -> torch.Tensor | None:
        """Return the tensor or the computed weight for `name` in `view`, whose layer peft may have wrapped."""
        for candidate in (name.removeprefix(prefix), get_constructed_name(view, name, prefix)):
            if candidate in self.tensors:
                return self.tensors[candidate]
            if candidate in self._computed:
                with torch.no_grad():
                    return self._computed[candidate].get_plain_weight()
        return None

    def match_tensors(
        self,
        destination: ModelDestination,
        computed: Sequence[ComputedWeight],
        names: Collection[str],
        prefix: str = "",
    ) -> ReferenceMatch:
        """Find the tensors for `names`, where this model corresponds to the destination's module at `prefix`."""
        match = ReferenceMatch()
        weights_by_name = {name: weight for weight in computed for name in weight.stored_names}
        for name in names:
            weight = weights_by_name.get(name)
            if weight is not None and name == f"{weight.name}_mask":
                continue  # a pruning mask is not reinitialised
            aliases = [alias for alias in destination.get_ties().get_group(name) if alias.startswith(prefix)]
            candidates = (self._find_tensor(destination.view, alias, prefix) for alias in aliases)
            tensor = next((candidate for candidate in candidates if candidate is not None), None)
            if tensor is None and weight is not None:
                tensor = self._derive_stored_tensor(destination.view, weight, name, prefix)
            shape = destination.tensors[name].shape
            if tensor is None:
                match.missing.append(name)
            elif tensor.shape != shape:
                match.mismatched[name] = (
                    f"{escape_control_characters(name)} has shape {shape}, but is built as {tuple(tensor.shape)}"
                )
            else:
                match.tensors[name] = tensor.detach()
        return match

    def _derive_stored_tensor(
        self, view: ModelView, weight: ComputedWeight, name: str, prefix: str
    ) -> torch.Tensor | None:
        """Compute the tensor `name` that stores `weight`, for a layer that was pruned or reparametrized later."""
        plain = self._find_tensor(view, weight.name, prefix)
        if plain is None:
            return None
        with torch.no_grad():
            return weight.compute_stored_tensors(plain.detach()).get(name)

    def get_values(
        self, destination: ModelDestination, computed: Sequence[ComputedWeight], names: Collection[str]
    ) -> dict[str, LazyTensor]:
        """Return the values for all `names`. Raise if a tensor is missing in this model, or differs in shape."""
        match = self.match_tensors(destination, computed, names)
        if match.missing or match.mismatched:
            raise self._build_mismatch_error(match, destination, names)
        meta_names = [name for name, tensor in match.tensors.items() if tensor.is_meta]
        if meta_names:
            raise SurgeryError(
                f"factory builds {format_name_list(meta_names)} on the meta device, without values.",
                "Pass a factory that builds the model on the CPU.",
            )
        return {name: as_lazy_tensor(tensor) for name, tensor in match.tensors.items()}

    def _build_mismatch_error(
        self, match: ReferenceMatch, destination: ModelDestination, names: Collection[str]
    ) -> SurgeryError:
        problems = [f"it lacks {format_name_list(match.missing)}"] if match.missing else []
        problems += list(match.mismatched.values())[:_MAX_LISTED_MISMATCHES]
        unmatched_names = [*match.missing, *match.mismatched]
        advice = "Pass a factory that builds this model, with the same arguments and the same later changes"
        if len(unmatched_names) < len(names):
            selector = suggest_selector(unmatched_names, destination.state)
            advice += f", or exclude these tensors with {format_option('exclude', selector)}"
        class_name = type(self.view.modules[""]).__name__
        return SurgeryError(
            f"The {class_name} that factory builds does not match the model: {'; '.join(problems)}.", f"{advice}."
        )


def find_pretrained_names(model: nn.Module) -> list[str]:
    """Return the parameters that `from_pretrained` has loaded into a transformers model."""
    if not transformers_api.is_pretrained_model(model):
        return []
    parameters = model.named_parameters(remove_duplicate=False)
    return [name for name, parameter in parameters if transformers_api.INITIALIZED_FLAG in vars(parameter)]


def validate_untrained(reference: nn.Module, view: ModelView, names: Collection[str]) -> None:
    """Raise if `reference` has trained values for `names`: tensors shared with `view`, or pretrained tensors."""
    reference_ids = set(map(id, reference.parameters()))
    shared_names = [name for name in names if name in view.tensors and id(view.tensors[name]) in reference_ids]
    if shared_names:
        raise SurgeryError(
            f"factory returns the model's own {format_name_list(shared_names)}, so they would keep their values.",
            "Build all selected modules inside factory.",
        )
    pretrained_names = [name for name in find_pretrained_names(reference) if name in names]
    if pretrained_names:
        raise SurgeryError(
            f"factory loads {format_name_list(pretrained_names)} with from_pretrained, "
            "so they would have trained values.",
            f"Build the model from its config, as in factory=lambda: {type(reference).__name__}(model.config).",
        )
