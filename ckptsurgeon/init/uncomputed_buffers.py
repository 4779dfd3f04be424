"""Computes the non-persistent buffers, such as rotary frequencies, of a model that was built on the meta device."""

from collections.abc import Collection

from torch import nn

from ckptsurgeon.contents.report import Report
from ckptsurgeon.devices.write_planner import Write
from ckptsurgeon.errors import SurgeryError, format_option
from ckptsurgeon.init.assignment import Assignment
from ckptsurgeon.init.seeds import Seed
from ckptsurgeon.init.targets.base import InitFunction
from ckptsurgeon.init.targets.live_model import LiveModelTarget
from ckptsurgeon.libraries import transformers_api
from ckptsurgeon.model.structure.uninitialized_buffers import find_uninitialized_buffers
from ckptsurgeon.model.structure.view import ModelView, get_tensor_owner
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.names.folding import format_name_list, suggest_selector
from ckptsurgeon.names.segments import iter_prefixes, with_ancestors
from ckptsurgeon.tensors.lazy import LazyTensor

_BUFFER_METHOD = "init_non_persistent_buffers"  # timm's convention, which any module may implement
_RESET_METHOD = "reset_parameters"  # what FSDP calls after `to_empty`


def plan_buffer_writes(view: ModelView, report: Report, excluded: Collection[str]) -> dict[str, Write]:
    """Compute the uninitialised buffers with the model's own code, and add their names to `report.written`.

    Raises:
        SurgeryError: A buffer of a module that is being loaded cannot be computed, and is not in `excluded`.
    """
    uninitialized = find_uninitialized_buffers(view)
    if not uninitialized.names:
        return {}
    destination = ModelDestination.build_for_reinit(view)
    ties = destination.get_ties()
    names = [name for name in view.non_persistent if name in uninitialized.names]
    computation = _BufferComputation(destination)
    computation.run_transformers_init(names)
    computation.run_method(_BUFFER_METHOD, names, include_ancestors=True)
    computation.run_method(_RESET_METHOD, uninitialized.certain, include_ancestors=False)

    uncomputed = [name for name in computation.find_pending_names(names) if name in uninitialized.certain]
    required = _find_required_buffers(view, [name for name in uncomputed if name not in excluded], report.written)
    if required:
        raise _build_uncomputed_buffers_error(destination, required) from computation.error
    report.skipped.update(dict.fromkeys(uncomputed, "a non-persistent buffer that is still uninitialised"))
    report.written += [name for name in names if ties.get_first_name(name) in computation.values]
    return {name: (destination.state[name], data) for name, data in computation.values.items()}


class _BufferComputation:
    """Runs a model's methods on proxies of its tensors, and collects the buffers that they write."""

    def __init__(self, destination: ModelDestination) -> None:
        self._destination = destination
        self._modules = destination.view.modules
        self.values: dict[str, LazyTensor] = {}  # by the first name of each tie
        self.error: SurgeryError | None = None

    def find_pending_names(self, names: Collection[str]) -> list[str]:
        return [name for name in names if self._destination.get_ties().get_first_name(name) not in self.values]

    def run_transformers_init(self, names: Collection[str]) -> None:
        roots = tuple(
            prefix for prefix, module in self._modules.items() if transformers_api.is_pretrained_model(module)
        )
        self._compute_buffers([name for name in names if name.startswith(roots)], None)

    def run_method(self, method_name: str, names: Collection[str], *, include_ancestors: bool) -> None:
        """Call `method_name` on each module that owns a pending buffer of `names`, or that contains one."""
        module_ids = set[int]()
        covered_names = []
        for name in self.find_pending_names(names):
            if include_ancestors:
                modules = [self._modules[prefix] for prefix in iter_prefixes(name)]
            else:
                modules = [get_tensor_owner(name, self._modules)[0]]
            matching_ids = [id(module) for module in modules if callable(getattr(type(module), method_name, None))]
            if matching_ids:
                module_ids.update(matching_ids)
                covered_names.append(name)

        def call_method(module: nn.Module) -> None:
            if id(module) in module_ids:
                getattr(module, method_name)()

        self._compute_buffers(covered_names, call_method)

    def _compute_buffers(self, names: Collection[str], function: InitFunction | None) -> None:
        if not names:
            return
        assignment = Assignment(dict.fromkeys(map(self._destination.get_ties().get_first_name, names)), set(), {})
        try:
            self.values |= LiveModelTarget(self._destination).compute_model_values(assignment, Seed(0), function).values
        except SurgeryError as error:
            self.error = error


def _find_required_buffers(view: ModelView, names: Collection[str], written: Collection[str]) -> list[str]:
    """Return the buffers in `names` whose innermost module with a state_dict is being loaded, wholly or in part."""
    if not names:
        return []
    state_paths = with_ancestors(view.state)
    written_paths = with_ancestors(written)
    required = []
    for name in names:
        scope = next((prefix[:-1] for prefix in iter_prefixes(name) if prefix[:-1] in state_paths), "")
        if not scope or scope in written_paths:
            required.append(name)
    return required


def _build_uncomputed_buffers_error(destination: ModelDestination, names: Collection[str]) -> SurgeryError:
    exclude = format_option("exclude", suggest_selector(names, destination.state))
    return SurgeryError(
        f"The model was built on the meta device, and none of its methods computes {format_name_list(names)}. "
        "A checkpoint does not store non-persistent buffers, so these would remain uninitialised.",
        f"Build the model under accelerate.init_empty_weights(), which allocates buffers; compute them in an "
        f"{_BUFFER_METHOD}() method of their module; or assign them yourself, and pass {exclude}.",
    )
