"""Ties: several names for one tensor, such as a language model's input embedding and its output head."""

from collections.abc import Hashable, Iterable


class Ties(dict[str, list[str]]):
    """Maps each tied name to all the names of its tensor, in order. Names that are not tied are absent."""

    @classmethod
    def from_identities(cls, names: Iterable[tuple[str, Hashable]]) -> Ties:
        """Build the ties of `(name, identity)` pairs. Names with equal identities are tied.

        The caller decides what identifies a tensor, since that differs between kinds of source.
        """
        first_names: dict[Hashable, str] = {}
        groups: dict[str, list[str]] = {}
        for name, identity in names:
            first_name = first_names.setdefault(identity, name)
            if first_name != name:
                groups.setdefault(first_name, [first_name]).append(name)
        return cls.from_groups(groups[first_name] for first_name in first_names.values() if first_name in groups)

    @classmethod
    def from_groups(cls, groups: Iterable[list[str]]) -> Ties:
        return cls((name, group) for group in groups if len(group) > 1 for name in group)

    @property
    def groups(self) -> list[list[str]]:
        return [group for name, group in self.items() if name == group[0]]

    def get_group(self, name: str) -> list[str]:
        """Return all names of the tensor `name`, whether or not it is tied."""
        return self.get(name) or [name]

    def get_first_name(self, name: str) -> str:
        """Return the first name of the tensor `name`, under which new values for the tensor are stored."""
        return self[name][0] if name in self else name
