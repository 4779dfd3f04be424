"""Class checks by name, which work without installing or importing the class's library."""

from functools import lru_cache


@lru_cache(maxsize=1024)
def get_mro_class_names(cls: type) -> frozenset[str]:
    """Return the names of `cls` and of all its base classes."""
    return frozenset(base.__name__ for base in cls.__mro__)


def inherits_from_package(package: str, cls: type, class_name: str) -> bool:
    """Whether `cls` inherits from `package`'s `class_name`. Use it for names that user classes may also have."""
    return any(base.__name__ == class_name and str(base.__module__).startswith(f"{package}.") for base in cls.__mro__)


def isinstance_by_name(value: object, class_name: str) -> bool:
    return class_name in get_mro_class_names(type(value))  # type: ignore[arg-type]
