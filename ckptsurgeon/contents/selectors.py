"""The selectors that depend on roles: `is:buffer`, `is:optimizer`, and explicit matches of optimizer state."""

from collections.abc import Collection, Iterable

from ckptsurgeon.contents.roles import OPTIMIZER_ROLES, Role, Roles
from ckptsurgeon.errors import SurgeryError, format_option
from ckptsurgeon.names.selectors import MatchKind, Names

_ROLES_BY_SELECTOR = {"is:buffer": (Role.BUFFER,), "is:optimizer": OPTIMIZER_ROLES}


class CheckpointNames(Names):
    """A checkpoint's names, searchable with selectors.

    An edit of weights skips optimizer state unless a selector matches it explicitly. A match is explicit if the
    selector matches only optimizer state, as `optimizer` and `*.exp_avg` do, and `*` and `*.head` do not.
    """

    def __init__(self, names: Collection[str], label: str, roles: Roles, optimizer_files: Collection[str]) -> None:
        super().__init__(names, label)
        self._roles = roles
        self._optimizer_files = optimizer_files

    def refine_match_kinds(self, matches: Iterable[tuple[str, MatchKind]]) -> Iterable[tuple[str, MatchKind]]:
        matches = list(matches)
        roles = self._roles
        if not all(roles[name] in OPTIMIZER_ROLES for name, _ in matches):
            return matches
        return [(name, kind if roles[name] is Role.OPTIMIZER_COUNTER else MatchKind.NAMED) for name, kind in matches]

    def find_module_matches(self, selector: object) -> dict[str, MatchKind]:
        roles = _ROLES_BY_SELECTOR.get(selector.strip()) if isinstance(selector, str) else None
        if roles is None:
            return super().find_module_matches(selector)
        matches = [(name, MatchKind.INDIRECT) for name in self.all if self._roles[name] in roles]
        if matches:
            return dict(self.refine_match_kinds(matches))
        hint = ""
        if self._optimizer_files and roles is OPTIMIZER_ROLES:
            hint = (
                f"Its optimizer is stored in {', '.join(self._optimizer_files)}. Edit that file, "
                f"or omit it with {format_option('weights_only')}."
            )
        raise SurgeryError(f"{selector!r} matches nothing in {self.label}.", hint)
