"""The global random generators: torch's on each device, NumPy's and Python's."""

import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ckptsurgeon.libraries import torch_private

_NUMPY_AND_PYTHON_LOCK = threading.RLock()
_NUMPY_SEED_LIMIT = 1 << 32  # exclusive
_DEVICE_SEED_LIMIT = 1 << 62  # exclusive


def capture_rng_state(devices: set[torch.device]) -> dict[str, Any]:
    """Return the states of all global generators, with torch's for `devices` and all initialised accelerators.

    An initialised accelerator may run a model that is offloaded to the CPU between steps.
    """
    version, words, gauss = random.getstate()
    return {
        **_get_torch_rng_states(devices | _get_accelerators(initialized_only=True)),
        "numpy": np.random.get_state(legacy=False),
        "python": (version, np.array(words, np.uint32), gauss),
    }


def restore_rng_state(state: Mapping[str, Any]) -> None:
    """Set the global generators to a `state` from `capture_rng_state`. Devices that this host lacks are skipped."""
    _set_torch_rng_states(state, _get_accelerators(initialized_only=False) if state["devices"] else set())
    np.random.set_state(state["numpy"])
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))


def _get_accelerators(*, initialized_only: bool) -> set[torch.device]:
    """Return this host's accelerator devices. With `initialized_only`, omit a runtime that is not initialised.

    Reading a generator initialises its runtime, which a job on the CPU must not do: that would break `fork`.
    """
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return set()
    backend = torch.get_device_module(accelerator)
    if initialized_only and hasattr(backend, "is_initialized") and not backend.is_initialized():
        return set()
    return {torch.device(accelerator.type, index) for index in range(backend.device_count())}


def _get_torch_rng_states(devices: set[torch.device]) -> dict[str, Any]:
    accelerators = (device for device in devices if device.type not in ("cpu", "meta"))
    return {
        "torch": torch.get_rng_state(),
        "devices": {str(device): torch.get_device_module(device).get_rng_state(device) for device in accelerators},
    }


def _set_torch_rng_states(state: Mapping[str, Any], devices: set[torch.device]) -> None:
    torch.set_rng_state(state["torch"])
    for device in devices:
        if str(device) in state["devices"]:
            torch.get_device_module(device).set_rng_state(state["devices"][str(device)], device)


type GeneratorGetter = Callable[[], torch.Generator]
"""Returns the generator that this thread's torch calls on the CPU currently sample from."""


@contextmanager
def fork_torch_rng(devices: set[torch.device]) -> Iterator[Callable[[int], AbstractContextManager[GeneratorGetter]]]:
    """Yield a function `seeded`. Inside `with seeded(seed)`, `seed` determines this thread's torch samples on the CPU.

    The global generators, including those of `devices`, are restored afterwards. If other threads exist, a private
    generator is used instead, because they may be sampling from the global one.
    """
    state = _get_torch_rng_states(devices)

    @contextmanager
    def seed_private_generator(seed: int) -> Iterator[GeneratorGetter]:
        mode = PrivateGeneratorMode(torch.Generator().manual_seed(seed))
        try:
            with mode:
                yield lambda: torch.default_generator if mode.was_reseeded else mode.generator
        finally:
            if mode.was_reseeded:
                _set_torch_rng_states(state, devices)

    def seed_global_generator(seed: int) -> AbstractContextManager[GeneratorGetter]:
        torch.default_generator.manual_seed(seed)
        return nullcontext(lambda: torch.default_generator)

    if threading.active_count() > 1:
        yield seed_private_generator
        return
    try:
        yield seed_global_generator
    finally:
        _set_torch_rng_states(state, devices)


@contextmanager
def preserve_numpy_and_python_rng() -> Iterator[None]:
    """Restore NumPy's and Python's global generators on exit. Unlike torch's, they cannot be replaced per thread."""
    with _NUMPY_AND_PYTHON_LOCK:
        numpy_state = np.random.get_state()
        python_state = random.getstate()
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def seed_numpy_and_python(seed: int) -> None:
    np.random.seed(seed % _NUMPY_SEED_LIMIT)
    random.seed(seed)


def sample_with_undo[Result](sample: Callable[[], Result], undo: ExitStack) -> Result:
    """Call `sample`, and have `undo` restore torch's global generator, unless another thread has used it since."""
    state_before = torch.get_rng_state()
    result = sample()
    state_after = torch.get_rng_state()

    @undo.callback
    def restore_state() -> None:
        if torch.equal(torch.get_rng_state(), state_after):
            torch.set_rng_state(state_before)

    return result


_RANDOM_FUNCTIONS = frozenset(
    (
        "uniform_", "normal_", "kaiming_uniform_", "bernoulli_", "cauchy_", "exponential_", "geometric_",
        "log_normal_", "random_", "rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm",
        "normal", "bernoulli", "binomial", "multinomial", "poisson", *torch_private.RANDOM_FUNCTIONS,
    )
)  # fmt: skip


class PrivateGeneratorMode(TorchFunctionMode):
    """A mode in which torch's random functions on the CPU use `generator` instead of the global generator.

    If the enclosed code reseeds the global generator, it depends on that generator, so the mode stops redirecting.
    """

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator
        self._global_seed = torch.initial_seed()

    @property
    def was_reseeded(self) -> bool:
        return torch.initial_seed() != self._global_seed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if (
            name in _RANDOM_FUNCTIONS
            and kwargs.get("generator") is None
            and not self.was_reseeded
            and _infer_device(args, kwargs).type == "cpu"
        ):
            try:
                return func(*args, **{**kwargs, "generator": self.generator})
            except TypeError:
                if not name.endswith("_like"):  # in older versions of torch, these accept no generator
                    raise
        return func(*args, **kwargs)


def add_device_generator(name: str, args: Any, kwargs: Any, get_generator: GeneratorGetter) -> Any:
    """Return `kwargs` for a call of the torch function `name`, with a generator added if it samples on an accelerator.

    That generator is seeded from `get_generator()`, and replaces the device's global one.
    """
    if name not in _RANDOM_FUNCTIONS or kwargs.get("generator"):
        return kwargs
    device = _infer_device(args, kwargs)
    if device.type in ("cpu", "meta"):
        return kwargs
    seed = int(torch.randint(_DEVICE_SEED_LIMIT, (), generator=get_generator(), device="cpu"))
    return {**kwargs, "generator": torch.Generator(device).manual_seed(seed)}


def use_cpu_as_default_device() -> AbstractContextManager[object]:
    """Return a context in which new tensors are created on the CPU, regardless of the default device."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def _infer_device(args: Any, kwargs: Any) -> torch.device:
    tensor_devices = (value.device for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
    device = kwargs.get("device") if kwargs.get("device") is not None else next(tensor_devices, None)
    return torch.device(torch.get_default_device() if device is None else device)
