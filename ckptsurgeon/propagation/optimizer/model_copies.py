"""Detects untrained copies of a model in its checkpoint: weight averages, RL target networks and teachers."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from ckptsurgeon.names.segments import with_ancestors
from ckptsurgeon.propagation.optimizer.parameters import Parameter

_COPY_NAME = re.compile(r"(^|_)(ema|swa|avg|averaged?|shadow|target|teacher|best|callbacks)([_0-9]|$)", re.IGNORECASE)
_MAX_COPY_DEPTH = 2  # how many leading modules of a name are compared with `_COPY_NAME`


def find_model_copies(parameters: Sequence[Parameter]) -> dict[int, str]:
    """Map the index of each parameter that belongs to a copy of a model to the module path of that copy.

    A module is a copy if its name matches `_COPY_NAME`, and each of its shapes also occurs outside the copies.
    """
    indices_by_path: dict[str, list[int]] = defaultdict(list)
    other_parameters = []
    for index, parameter in enumerate(parameters):
        path = _find_copy_path(parameter.name)
        if path is None:
            other_parameters.append(parameter)
        else:
            indices_by_path[path].append(index)
    if not indices_by_path:
        return {}

    other_shapes = {parameter.shape for parameter in other_parameters}
    other_paths = with_ancestors(parameter.name for parameter in other_parameters)
    paths_by_index: dict[int, str] = {}
    for path, indices in indices_by_path.items():
        has_known_shapes = all(parameters[index].shape in other_shapes for index in indices)
        if has_known_shapes and not _is_unrelated_target(path, parameters[indices[0]].container, other_paths):
            paths_by_index.update(dict.fromkeys(indices, path))
    return paths_by_index


def _find_copy_path(name: str) -> str | None:
    modules = name.split(".")[:-1][:_MAX_COPY_DEPTH]
    for depth, module in enumerate(modules, 1):
        if _COPY_NAME.search(module):
            return ".".join(modules[:depth])
    return None


def _is_unrelated_target(path: str, container: str, other_paths: Collection[str]) -> bool:
    """Whether "target" in `path` has another meaning, as in `target_embedding`.

    The word marks a copy only if the module is a separate state_dict, or if `path` without that word also exists.
    """
    if "target" not in path.lower() or container == f"{path}.":
        return False
    return re.sub(r"(?i)_target|target_", "", path) not in other_paths
