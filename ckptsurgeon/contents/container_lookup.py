"""Finds the state_dict, pickled model or directory component that contains a tensor."""

from ckptsurgeon.contents.components import list_components
from ckptsurgeon.contents.index import Index
from ckptsurgeon.names.segments import iter_prefixes


def find_container_prefix(index: Index, name: str) -> str:
    """Return the prefix of the state_dict, pickled model or directory component that contains the tensor `name`.

    The outermost pickled model takes precedence. If there is no pickled model, the result is the innermost container.
    """
    containers = index.layout.containers if index.layout else {}
    enclosing = [prefix for prefix in iter_prefixes(name) if prefix in containers]
    for prefix in reversed(enclosing):
        if containers[prefix].is_module:
            return prefix
    if enclosing:
        return enclosing[0]
    return next(
        (
            component.prefix
            for component in list_components(index)
            if component.prefix and name.startswith(component.prefix)
        ),
        "",
    )
