"""The interface through which name matching reads the destination of a load or a reinitialisation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from ckptsurgeon.libraries.transformers_api import ModelConversions
from ckptsurgeon.names.conventions import canonicalize_name, get_skip_reason, get_unpruned_name
from ckptsurgeon.names.patch_grid import PatchGrid
from ckptsurgeon.names.quantization.weights import QuantizedWeights
from ckptsurgeon.names.selectors import Names
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.tensors.lazy import LazyTensor, Shape


class Destination(ABC):
    """The tensors to be written. The default methods are for a file; `ModelDestination` overrides them for a model."""

    non_persistent: Collection[str] = ()  # buffers that a state_dict omits
    file: object = None  # the `Index`, if the destination is one

    def __init__(
        self, tensors: Mapping[str, LazyTensor], names: Names, find_ties: Callable[[Iterable[str] | None], Ties]
    ) -> None:
        self.tensors = tensors
        self.names = names
        self._find_ties = find_ties

    def get_ties(self, required_names: Iterable[str] | None = None) -> Ties:
        """Return at least the ties that include a name in `required_names`, or all ties if that is None."""
        return self._find_ties(required_names)

    @property
    @abstractmethod
    def quantized(self) -> QuantizedWeights: ...

    @abstractmethod
    def is_parameter(self, name: str) -> bool: ...

    def has_values(self, name: str) -> bool:
        """Whether the tensor `name` has values, which a model's tensor on the meta device does not."""
        return True

    def accepts_any_shape(self, name: str) -> bool:
        """Whether the destination's own loading code validates the shape of the tensor `name`."""
        return False

    def get_skip_reason(self, name: str) -> str | None:
        """Return the reason why a source may omit the tensor `name`, or None if the tensor is required."""
        return get_skip_reason(name, self.tensors)

    def get_missing_tensor_advice(self, name: str) -> str | None:
        """Return advice for an error message if the destination is the reason why a source lacks `name`."""
        return None

    def find_patch_grids(self, table_name: str) -> Iterable[PatchGrid]:
        """Return the grids that the modules near the position embedding `table_name` declare. Empty for a file."""
        return ()

    def find_aliases(self, source: Collection[str]) -> dict[str, Sequence[str]]:
        """Map each destination name to itself, followed by the aliases under which a source may store it."""
        aliases_by_name: dict[str, Sequence[str]] = {}
        for name in self.tensors:
            alias = canonicalize_name(get_unpruned_name(name, self.tensors) or name)
            aliases_by_name[name] = (name,) if alias == name else (name, alias)
        return aliases_by_name

    def find_conversions(self, source: Collection[str]) -> Iterable[ModelConversions]:
        """Return the conversions that each transformers model in the destination applies when it loads `source`."""
        return ()

    def adapt_to_source(self, sources: dict[str, str], shape_of: Callable[[str], Shape]) -> None:  # noqa: B027
        """Adjust the destination to `sources` before any value is read. The default does nothing.

        Args:
            sources: Maps destination names to source names. An override may remove entries.
            shape_of: Returns the shape of a source tensor.
        """
