"""Runs a model's init methods, or a user's function, in the sandbox."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

from torch import nn

from ckptsurgeon.devices.device_transfer import collect_devices
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.init.constructors.check import ConstructorCheck
from ckptsurgeon.init.init_methods import InitCall, iter_adapter_calls, iter_function_calls, iter_method_calls
from ckptsurgeon.init.sandbox.execution import Sandbox
from ckptsurgeon.init.sandbox.module_copies import isolate_modules
from ckptsurgeon.init.sandbox.proxies import TensorProxy, create_proxies
from ckptsurgeon.init.seeds import Seed, derive_seed
from ckptsurgeon.init.targets.base import InitFunction
from ckptsurgeon.model import random_generators
from ckptsurgeon.model.structure.computed_weights import ComputedWeight
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.segments import iter_prefixes

_FUNCTION_SEED_KEY = ""  # hashed into seeds instead of the label, so that a function's name does not affect its values

type _SeedGenerator = Callable[[int], AbstractContextManager[random_generators.GeneratorGetter]]


class InitCodeRunner:
    """Runs init code on proxies of a model's tensors, and stores the new values in `TensorProxy.result`.

    Args:
        destination: The model.
        computed: The model's computed weights.
        names: The names of the tensors to be reinitialised.
        seed: The seed from which each call's seed is derived.
        function: The user's function, or None for the model's init methods.
        check: If not None, rejects the results that may differ from the constructor's values.
    """

    def __init__(
        self,
        destination: ModelDestination,
        computed: Sequence[ComputedWeight],
        names: Collection[str],
        seed: Seed,
        function: InitFunction | None,
        check: ConstructorCheck | None,
    ) -> None:
        self._destination = destination
        self._seed = seed
        self._function = function
        self._check = check
        proxies = create_proxies(destination, computed, names, for_methods=function is None)
        self._sandbox = Sandbox(destination.view, proxies, computed)
        self._direct_proxies, self._selected_descendants = _group_proxies_by_prefix(proxies)
        ties = destination.get_ties()
        # For each selected proxy, the name under which the destination stores its values
        self.keys = {
            proxy: ties.get_first_name(proxy.computed_weight.main_name if proxy.computed_weight else proxy.names[0])
            for proxy in proxies
            if proxy.is_selected
        }
        self.calls: list[InitCall] = []
        self.writer_labels: dict[str, None] = {}  # the labels of the calls that wrote a selected tensor, in order

    def run_calls(self) -> None:
        view = self._destination.view
        with ExitStack() as stack:
            copies = stack.enter_context(isolate_modules(view, for_function=self._function is not None))
            self.calls = self._list_init_calls(self._sandbox.install_proxies(copies))
            base_seed = self._seed.get_value()  # before the generator's state is saved, since this may sample from it
            seed_generator = stack.enter_context(
                random_generators.fork_torch_rng(collect_devices(view.tensors.values()))
            )
            if self._seed.is_explicit and not all(call.is_torch_method for call in self.calls):
                stack.enter_context(random_generators.preserve_numpy_and_python_rng())
            for call in self.calls:
                if call.run is not None:
                    seed = derive_seed(base_seed, call.prefix, _FUNCTION_SEED_KEY if self._function else call.label)
                    written = self._run_seeded_call(call, seed_generator, seed)
                    self._discard_discrepant_results(call, written)

    def _list_init_calls(self, model: nn.Module) -> list[InitCall]:
        if self._function:
            # A function is called on unselected modules too, as by `apply`, since it may count its calls.
            return list(iter_function_calls(model, self._function))
        modules = self._sandbox.copies
        adapter_layers = {prefix: modules[prefix] for prefix in self._destination.view.adapter_layers}
        calls = [*iter_method_calls(model), *iter_adapter_calls(adapter_layers, modules)]
        return list(filter(self._is_call_required, calls))

    def _is_call_required(self, call: InitCall) -> bool:
        proxies = self._selected_descendants[call.prefix]
        if call.adapter and not any(proxy.is_in_adapter(call.adapter) for proxy in proxies):
            return False
        return any(self._is_call_applicable(call, proxy) for proxy in proxies)

    def _is_call_applicable(self, call: InitCall, proxy: TensorProxy) -> bool:
        return self._check is None or self._check.is_call_applicable(call, self.keys[proxy])

    def _accepts_result(self, call: InitCall, proxy: TensorProxy) -> bool:
        if not self._is_call_applicable(call, proxy):
            return False
        # Constructors tie a later layer to an earlier one, so a tie uses the values from its first name's module.
        # Values from the module of another name apply only if there are none yet.
        if self._function is not None or proxy.names[0].startswith(call.prefix):
            return True
        return not proxy.was_written and any(name.startswith(call.prefix) for name in proxy.names)

    def _run_seeded_call(self, call: InitCall, seed_generator: _SeedGenerator, seed: int) -> list[TensorProxy]:
        """Run `call` and return the written proxies. If recording misses a write, run it again without recording."""
        for record_fills in (True, False):
            if self._seed.is_explicit and not call.is_torch_method:
                random_generators.seed_numpy_and_python(seed)
            with seed_generator(seed) as get_generator:
                written = self._run_call(call, get_generator, record_fills)
            self._validate_base_unchanged(call)
            if written is not None:
                return written
        return []

    def _run_call(
        self, call: InitCall, get_generator: random_generators.GeneratorGetter, record_fills: bool
    ) -> list[TensorProxy] | None:
        assert call.run is not None
        candidates = [*self._direct_proxies[call.prefix], *self._selected_descendants[call.prefix]]
        accepts_result = partial(self._accepts_result, call)
        try:
            return self._sandbox.run_call(
                call.run, get_generator, candidates, accepts_result, record_fills=record_fills
            )
        except SurgeryError:
            raise
        except Exception as error:
            module_name = call.prefix[:-1] or "the model"
            raise SurgeryError(
                f"{call.label} failed on {module_name}: {error!r}",
                "The model is unchanged. Exclude that module, or initialise it with schemes.",
            ) from error

    def _validate_base_unchanged(self, call: InitCall) -> None:
        """Raise if `call` initialises an adapter, and has written an unselected tensor outside that adapter."""
        if not call.adapter:
            return
        base_names = [
            proxy.names[0] for proxy in self._sandbox.discarded_proxies if not proxy.is_in_adapter(call.adapter)
        ]
        if base_names:
            raise SurgeryError(
                f"The adapter {call.adapter!r} is subtracted from its base weight, so reinitialising it would change "
                f"{format_name_list(base_names)}.",
                "To recover its initial values, restore a snapshot that was taken after it was built.",
            )

    def _discard_discrepant_results(self, call: InitCall, written: Sequence[TensorProxy]) -> None:
        """Discard each result in `written` that may differ from the constructor's. A later call can replace it."""
        if written:
            self.writer_labels[call.label] = None
        if self._check is None:
            return
        for proxy in written:
            key = self.keys[proxy]
            if key not in self._destination.non_persistent and not self._check.accepts_result(call, proxy.names, key):
                proxy.result = None
                proxy.was_rejected = True


def _group_proxies_by_prefix(
    proxies: Sequence[TensorProxy],
) -> tuple[Mapping[str, list[TensorProxy]], Mapping[str, list[TensorProxy]]]:
    """Return two maps by module prefix: the module's own proxies, and the selected proxies at any depth below it."""
    direct_proxies = defaultdict(list)
    selected_descendants = defaultdict(list)
    for proxy in proxies:
        for name in proxy.names:
            direct_proxies[name[: name.rfind(".") + 1]].append(proxy)
            if proxy.is_selected:
                for prefix in iter_prefixes(name):
                    selected_descendants[prefix].append(proxy)
    return direct_proxies, selected_descendants
