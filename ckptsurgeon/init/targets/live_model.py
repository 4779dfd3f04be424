"""Computes the initial values that need a live model: from its constructor, its init code or computed weights."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import nn

from ckptsurgeon.contents.report import Report
from ckptsurgeon.devices.device_transfer import collect_devices
from ckptsurgeon.devices.torch_bridge import OwnedTensor, as_lazy_tensor
from ckptsurgeon.devices.write_executor import materialize_tensor
from ckptsurgeon.errors import SurgeryError, format_option, issue_warning
from ckptsurgeon.gc_pause import pause_gc
from ckptsurgeon.init.assignment import Assignment
from ckptsurgeon.init.constructors.audit import ConstructorAudit, Discrepancy
from ckptsurgeon.init.constructors.check import ConstructorCheck, build_discrepancy_error, build_uncovered_tensors_error
from ckptsurgeon.init.constructors.factory import ReferenceModel, build_model, validate_untrained
from ckptsurgeon.init.constructors.inferred_factory import Factory
from ckptsurgeon.init.constructors.inferred_values import InferredValues, infer_values
from ckptsurgeon.init.init_methods import InitCall, find_init_methods
from ckptsurgeon.init.sandbox.proxies import TensorProxy
from ckptsurgeon.init.sandbox.torch_layers import compute_layer_values
from ckptsurgeon.init.seeds import Seed
from ckptsurgeon.init.targets.base import InitFunction, InitResult, ReinitTarget
from ckptsurgeon.init.targets.init_code_runner import InitCodeRunner
from ckptsurgeon.model import random_generators
from ckptsurgeon.model.structure.computed_weights import ComputedWeight, iter_computed_weights
from ckptsurgeon.model.structure.view import validate_tensors_materialized
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.names.folding import format_name_list, suggest_selector
from ckptsurgeon.names.segments import iter_prefixes
from ckptsurgeon.tensors.blocks import LocalShard
from ckptsurgeon.tensors.lazy import LazyTensor


class LiveModelTarget(ReinitTarget):
    """A live model as the target of a reinitialisation."""

    destination: ModelDestination

    def __init__(self, destination: ModelDestination, reference: nn.Module | None = None) -> None:
        """Create the target. `reference` is a model with the constructor's values, and may be the destination."""
        super().__init__(destination)
        self._reference = reference

    def get_padding_rows(self, name: str) -> Sequence[int]:
        return self._padding_rows.get(name, ())

    @cached_property
    def _padding_rows(self) -> dict[str, list[int]]:
        rows_by_name = {}
        for prefix, module in self.destination.view.modules.items():
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.padding_idx is not None:
                rows_by_name[self.destination.get_ties().get_first_name(f"{prefix}weight")] = [module.padding_idx]
        return rows_by_name

    def compute_model_values(self, assignment: Assignment, seed: Seed, function: InitFunction | None) -> InitResult:
        return _ModelInitializer(self.destination, assignment, seed, function, self._reference).compute_values()


class FactoryModelTarget(LiveModelTarget):
    """A live model whose constructor's values come from a user's factory."""

    def __init__(self, destination: ModelDestination, factory: Factory) -> None:
        super().__init__(destination)
        self._factory = factory

    def compute_model_values(self, assignment: Assignment, seed: Seed, function: InitFunction | None) -> InitResult:
        view = self.destination.view
        names = assignment.get_constructor_names()
        if function is not None or not names:
            raise SurgeryError(
                "factory would have no effect, since init determines the values of all selected tensors.",
                "Omit factory or init. In a dict of rules, None selects the factory's values.",
            )
        reference = build_model(self._factory, seed.get_value(), collect_devices(view.tensors.values()))
        validate_untrained(reference, view, dict.fromkeys(names))
        return _ModelInitializer(self.destination, assignment, seed, None, reference).compute_values()


@dataclass
class _ModelInitializer:
    """The state of one call of `LiveModelTarget.compute_model_values`."""

    destination: ModelDestination
    assignment: Assignment
    seed: Seed
    function: InitFunction | None
    reference: nn.Module | None

    values: dict[str, LazyTensor] = field(default_factory=dict)  # by the first name of each tie
    report: Report = field(default_factory=Report)

    def compute_values(self) -> InitResult:
        schemes = self.assignment.schemes
        validate_tensors_materialized({name: self.destination.state[name] for name in schemes})
        self._ties = self.destination.get_ties()
        self._computed = list(iter_computed_weights(self.destination.view))
        self._apply_schemes_to_computed_weights()
        constructor_names = {} if self.function else dict.fromkeys(self.assignment.get_constructor_names())
        method_names = dict.fromkeys(
            name for name, scheme in schemes.items() if scheme is None and name not in constructor_names
        )
        with (
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            random_generators.use_cpu_as_default_device(),
        ):
            if method_names:
                self._run_init_code(method_names, None)
            if constructor_names and self.reference is not None:
                reference = ReferenceModel(self.reference)
                self.values |= reference.get_values(self.destination, self._computed, constructor_names)
                self.report.notes.append(f"initialised by a newly built {type(self.reference).__name__}")
            elif constructor_names:
                self._reproduce_constructor_values(constructor_names)
        return InitResult(self.values, self.report)

    def _apply_schemes_to_computed_weights(self) -> None:
        """Apply each scheme to the computed weight itself, unless a selector names one of its stored tensors."""
        schemes = self.assignment.schemes
        for weight in self._computed:
            scheme = schemes.get(weight.main_name)
            if scheme is None or not self.assignment.explicit_names.isdisjoint(weight.stored_names):
                continue
            with torch.no_grad():
                current = as_lazy_tensor(weight.get_plain_weight())
            data = scheme.generate_values(weight.name, current.dtype, current.shape, self.seed)
            selected = {name for name in schemes if schemes[name] is not None} | self.assignment.skipped.keys()
            self._store_computed_weight(weight, materialize_tensor(data), selected)

    def _store_computed_weight(self, weight: ComputedWeight, values: torch.Tensor, selected: Collection[str]) -> None:
        """Convert the new `values` of `weight` into its stored tensors, and store those that are `selected`."""
        with torch.no_grad():
            stored_tensors = weight.compute_stored_tensors(values)
        for name, tensor in stored_tensors.items():
            first_name = self._ties.get_first_name(name)
            if first_name in selected:
                self.values[first_name] = OwnedTensor(tensor)

    def _reproduce_constructor_values(self, names: Collection[str]) -> None:
        """Get the constructor's values without a user's factory: from an inferred one, or from audited init methods."""
        inferred = infer_values(self.destination, self._computed, names, self.seed.get_value())
        if inferred.discrepancies:
            raise build_discrepancy_error(self.destination, self.assignment, inferred.discrepancies)
        check = self._build_constructor_check(names, inferred)
        self.report.notes += inferred.notes
        # An init method of an ancestor of an inferred submodule may write into that submodule.
        has_outer_methods = any(map(self._has_ancestor_init_method, set(inferred.root_prefixes.values())))
        remaining_names = dict.fromkeys(
            name for name in names if has_outer_methods or name not in inferred.tensors or name in check.discrepancies
        )
        if inferred.reproducible_names:
            try:
                self._run_init_code(remaining_names | dict.fromkeys(sorted(inferred.reproducible_names)), check)
                remaining_names = {}
            except SurgeryError:  # as when a method expects a head that was replaced
                inferred.reproducible_names.clear()
        if remaining_names:
            self._run_init_code(remaining_names, check)
        for name, compute_values in inferred.tensors.items():
            if name not in self.values:
                self.values[name] = compute_values()

    def _build_constructor_check(self, names: Collection[str], inferred: InferredValues) -> ConstructorCheck:
        computed_names = [weight.name for weight in self._computed]
        aliases = [alias for name in names for alias in self._ties.get_group(name)]
        audit = ConstructorAudit(self.destination.view, aliases, computed_names, inferred.trusted_prefixes)
        check = ConstructorCheck(audit, inferred)
        for name, root_prefix in inferred.root_prefixes.items():
            discrepancy = audit.find_discrepancy(self._ties.get_group(name), root_prefix, None)
            if discrepancy:
                check.discrepancies[name] = discrepancy
        return check

    def _has_ancestor_init_method(self, prefix: str) -> bool:
        modules = self.destination.view.modules
        return any(
            find_init_methods(type(modules[ancestor])) for ancestor in iter_prefixes(prefix) if ancestor != prefix
        )

    def _run_init_code(self, names: Collection[str], check: ConstructorCheck | None) -> None:
        """Compute `names` with the init methods or the user's function. `check` accepts only constructor values."""
        if self._try_compute_torch_layers(names, check):
            return
        runner = InitCodeRunner(self.destination, self._computed, names, self.seed, self.function, check)
        runner.run_calls()
        self._store_proxy_results(runner.keys, names, check)
        if runner.writer_labels:
            self.report.notes.append(f"initialised by {', '.join(runner.writer_labels)}")
        if check is None:
            self._warn_about_uncalled_methods(runner.calls)

    def _try_compute_torch_layers(self, names: Collection[str], check: ConstructorCheck | None) -> bool:
        """Compute `names` without the sandbox. Return False if that is not possible."""
        if self.function or any(name in names for weight in self._computed for name in weight.stored_names):
            return False
        with pause_gc():
            result = compute_layer_values(self.destination, names, self.seed.get_value())
        if result is None or (check and not all(map(check.accepts_reset_parameters, names))):
            return False
        self.values |= result.values
        self.report.notes.append(f"initialised by {', '.join(result.method_labels)}")
        return True

    def _warn_about_uncalled_methods(self, calls: Sequence[InitCall]) -> None:
        called_prefixes = {call.prefix for call in calls if call.run is not None}
        uncalled_labels = [call.label for call in calls if call.run is None and call.prefix not in called_prefixes]
        for label in dict.fromkeys(uncalled_labels):
            self.report.notes.append(f"{label} was not called, since it requires arguments")
            issue_warning(
                f"{label} requires arguments, so it was not called. If the constructor calls it, pass it as init=."
            )

    def _store_proxy_results(
        self, keys: Mapping[TensorProxy, str], names: Collection[str], check: ConstructorCheck | None
    ) -> None:
        """Store the results of the proxies in `keys`. Raise if a tensor in `names` has no complete, accepted result."""
        discrepancies = check.discrepancies if check else {}
        inferred_names = check.inferred.tensors if check else {}
        uncovered_names: list[str] = []
        rejected: dict[str, Discrepancy] = {}
        for name, proxy in self._choose_proxies(keys).items():
            key = keys[proxy]
            is_uncovered = _has_uncovered_elements(proxy)
            if key in discrepancies and (proxy.result is None or is_uncovered):
                stored_names = proxy.computed_weight.stored_names if proxy.computed_weight else [key]
                rejected |= dict.fromkeys(filter(names.__contains__, stored_names), discrepancies[key])
            elif proxy.result is None and key in inferred_names:
                continue  # the values from the inferred factory apply
            elif is_uncovered:
                uncovered_names += self._ties.get_group(name)
            else:
                self._store_result(name, proxy, names)
        if rejected:
            raise build_discrepancy_error(self.destination, self.assignment, rejected, uncovered_names)
        uncovered_names = uncovered_names or self._find_unwritten_stored_parameters(names, inferred_names)
        if uncovered_names:
            raise self._build_uncovered_tensors_error(uncovered_names)

    def _choose_proxies(self, proxies: Iterable[TensorProxy]) -> dict[str, TensorProxy]:
        """Map each non-empty tensor to its proxy. Of several proxies of a tie, the last written one is chosen."""
        ordered = sorted(proxies, key=lambda proxy: proxy.was_written)
        return {self._ties.get_first_name(proxy.names[0]): proxy for proxy in ordered if proxy.current.size}

    def _store_result(self, name: str, proxy: TensorProxy, selected: Collection[str]) -> None:
        """Store the result of `proxy` under `name`, or report the tensor as skipped if no code wrote it."""
        weight = proxy.computed_weight
        if proxy.result is None:
            if self.function:
                reason = "the function does not write it"
            else:
                reason = "a buffer that the model's code does not reset"
            self.report.skipped.update(dict.fromkeys(weight.stored_names if weight else proxy.names, reason))
        elif weight:
            self._store_computed_weight(weight, materialize_tensor(proxy.result), selected)
        elif isinstance(proxy.current, LocalShard):
            self.values[name] = LocalShard(proxy.current.shape, proxy.current.offsets, proxy.result)
        else:
            self.values[name] = proxy.result

    def _find_unwritten_stored_parameters(self, names: Collection[str], inferred_names: Collection[str]) -> list[str]:
        """Return the parameters in `names` that store a computed weight, and that no init method wrote."""
        if self.function is not None:
            return []
        stored_names = {name for weight in self._computed for name in weight.stored_names}
        return [
            name
            for name in names
            if name in stored_names
            and name not in self.values
            and name not in inferred_names
            and self.destination.is_parameter(name)
        ]

    def _build_uncovered_tensors_error(self, names: list[str]) -> SurgeryError:
        if self.function is None:
            return build_uncovered_tensors_error(self.destination, self.assignment, names)
        exclude = format_option("exclude", suggest_selector(names, self.destination.state))
        return SurgeryError(
            f"The init function computes {format_name_list(names)} from values that are not available: "
            "they are on the meta device or on another rank.",
            f"Set all values in the function, or exclude these tensors with {exclude}.",
        )


def _has_uncovered_elements(proxy: TensorProxy) -> bool:
    """Whether `proxy` has elements that needed new values, but were not written or were computed from unknown ones."""
    if proxy.result is None:
        return proxy.starts_as_nan
    may_contain_nan = proxy.starts_as_nan or bool(proxy.shard_slices) or not proxy.has_values
    return may_contain_nan and _contains_nan(proxy.result)


def _contains_nan(data: LazyTensor) -> bool:
    tensor = data.tensor
    if tensor is None:  # a recorded fill, whose arguments are finite
        return False
    # A sum excludes NaN in a tenth of the time of a mask. A NaN sum proves nothing, since `inf - inf` is NaN too.
    if tensor.dtype in (torch.float32, torch.bfloat16) and not tensor.sum().isnan():
        return False
    return bool(tensor.isnan().any())
