"""The decorator that makes a `Checkpoint` method available on the command line."""

from collections.abc import Callable
from enum import StrEnum
from typing import Any, NamedTuple

_DECLARATION_ATTRIBUTE = "command_declaration"


class HelpSection(StrEnum):
    """The headings of `ckptsurgeon --help`, in display order."""

    INSPECT = "Inspect"
    SNAPSHOTS = "Snapshot and restore"
    NAMES = "Edit names"
    LAYERS = "Edit layers"
    VALUES = "Edit values"
    SHAPES = "Edit shapes"
    RECIPES = "Apply several edits"


class CommandDeclaration(NamedTuple):
    name: str
    section: HelpSection
    method: Callable[..., Any]


def edit_command[Method: Callable[..., Any]](
    section: HelpSection, *, name: str | None = None
) -> Callable[[Method], Method]:
    """Declare an edit method as a command and as a recipe step.

    `cli.steps` derives the arguments, options and defaults from the signature, and the help from the docstring.

    Args:
        section: The heading under which `ckptsurgeon --help` lists the command.
        name: The command's name. By default, the method's name with hyphens for underscores.
    """

    def attach_declaration(method: Method) -> Method:
        command_name = name or method.__name__.replace("_", "-")
        setattr(method, _DECLARATION_ATTRIBUTE, CommandDeclaration(command_name, section, method))
        return method

    return attach_declaration


def find_declarations(checkpoint_class: type) -> dict[str, CommandDeclaration]:
    """Return the commands that `checkpoint_class` and its bases declare, by command name, in definition order."""
    declarations: dict[str, CommandDeclaration] = {}
    for base in checkpoint_class.__mro__:
        for member in vars(base).values():
            declaration = getattr(member, _DECLARATION_ATTRIBUTE, None)
            if declaration is not None:
                declarations.setdefault(declaration.name, declaration)
    return declarations
