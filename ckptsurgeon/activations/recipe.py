"""The result of matching by activations: a list of ordinary edits."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.text import as_html


class RecipeStep(NamedTuple):
    """A call of the `Checkpoint` method `command`."""

    command: str
    arguments: tuple[Any, ...]
    options: Mapping[str, Any]

    def __str__(self) -> str:
        words = [self.command]
        for name, value in self.options.items():
            flag = "--" + name.replace("_", "-")
            words += [flag] if value is True else [flag, _format_argument(value)]
        if any(isinstance(value, str) and value.startswith("-") for value in self.arguments):
            words.append("--")
        return shlex.join([*words, *map(_format_argument, self.arguments)])


def _format_argument(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


@dataclass(repr=False)
class Recipe:
    """The edits that `match` inferred from activations. They print as a recipe for `ckptsurgeon apply -f`.

    Attributes:
        steps: The edits, in order. Each has a `command`, `arguments` and `options`.
        notes: How closely the activations agree, and which of the target's tensors the recipe does not produce.
    """

    steps: list[RecipeStep]
    notes: list[str]

    def apply[Edited](self, checkpoint: Edited) -> Edited:
        """Apply the steps to a checkpoint of the source's architecture, which may have more layers.

        Args:
            checkpoint: A `Checkpoint`, as `open` returns it.

        Returns:
            The edited checkpoint, with the target's names and layout.

        Raises:
            SurgeryError: A step does not fit the checkpoint.

        Example:
            >>> source = cs.open(nn.Conv1d(4, 4, 1))
            >>> recipe = source.match(nn.Conv1d(4, 4, 1), example_inputs=(torch.randn(1, 4, 3),))
            >>> list(recipe.apply(source))
            ['weight', 'bias']
        """
        for step in self.steps:
            if not hasattr(checkpoint, step.command):
                raise SurgeryError(
                    f"checkpoint must be a Checkpoint, got {type(checkpoint).__name__}.", "Pass cs.open(checkpoint)."
                )
            try:
                checkpoint = getattr(checkpoint, step.command)(*step.arguments, **step.options)
            except SurgeryError as error:
                raise SurgeryError(f"The step `{step}` failed: {error}") from error
        return checkpoint

    def to_dict(self) -> dict[str, Any]:
        """Return the recipe as plain data.

        Returns:
            A dict with the `steps` as recipe lines, and the `notes`.

        Raises:
            Nothing.

        Example:
            >>> target = nn.Sequential(nn.Linear(4, 2))
            >>> cs.open(nn.Linear(4, 2)).match(target, example_inputs=(torch.randn(3, 4),)).to_dict()["steps"]
            ["rename '' 0"]
        """
        return {"steps": list(map(str, self.steps)), "notes": self.notes}

    def __str__(self) -> str:
        lines = [*(f"# {note}" for note in self.notes), *map(str, self.steps)]
        return "\n".join(map(escape_control_characters, lines))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(str(self))
