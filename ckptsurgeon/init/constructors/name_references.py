"""Finds the dotted names that a function refers to, in its bytecode, since source is not always available."""

import dis
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from types import CodeType
from typing import Literal

type NameScope = Literal["local", "global", "super", "expression"]

_LOOKAHEAD_COUNT = 8  # the number of instructions after a reference that are inspected to classify its use
_JUMPS = ("POP_JUMP_IF", "JUMP_FORWARD")
_NONE_TESTS = ("POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE")


@dataclass(frozen=True)
class NameReference:
    """One use of a name such as `self.head.weight`. In `layers[0].weight`, `weight` has the scope "expression"."""

    scope: NameScope
    variable: str  # empty in the scopes "super" and "expression"
    attributes: tuple[str, ...]
    is_store: bool  # the last attribute is assigned
    is_method_call: bool  # the last attribute is called
    has_no_arguments: bool  # the reference is called without arguments
    is_conditional: bool  # the function can return without evaluating the reference
    is_only_identity: bool  # the reference is only compared with None, or assigned to an attribute


def find_name_references(code: CodeType) -> Iterator[NameReference | CodeType]:
    """Yield the references of `code`, and the code of its nested functions, in the order of the source."""
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    conditional_offsets = _find_conditional_offsets(instructions)
    index = 0
    while index < len(instructions):
        instruction = instructions[index]
        if isinstance(instruction.argval, CodeType):
            yield instruction.argval
        scope = _get_scope(instruction)
        if scope is None:
            index += 1
            continue
        end = _find_chain_end(instructions, index)
        next_instructions = instructions[end : end + _LOOKAHEAD_COUNT]
        yield _build_reference(
            scope, instructions[index:end], next_instructions, instruction.offset in conditional_offsets
        )
        index = end


def _get_scope(instruction: dis.Instruction) -> NameScope | None:
    """Return the scope of the reference that `instruction` begins, or None if it begins none."""
    if "LOAD_FAST" in instruction.opname or instruction.opname == "LOAD_DEREF":
        return "local"
    if instruction.opname == "LOAD_GLOBAL":
        return "global"
    if instruction.opname == "LOAD_SUPER_ATTR":
        return "super"
    return "expression" if instruction.opname in ("LOAD_ATTR", "STORE_ATTR") else None


def _find_chain_end(instructions: Sequence[dis.Instruction], start: int) -> int:
    """Return the index after the attribute accesses that follow the instruction at `start`."""
    end = start + 1
    while instructions[end - 1].opname != "STORE_ATTR" and instructions[end].opname in ("LOAD_ATTR", "STORE_ATTR"):
        end += 1
    return end


def _build_reference(
    scope: NameScope,
    chain: Sequence[dis.Instruction],
    next_instructions: Sequence[dis.Instruction],
    is_conditional: bool,
) -> NameReference:
    names = [instruction.argval for instruction in chain]
    variable = names.pop(0) if scope in ("local", "global") else ""
    if isinstance(variable, tuple):  # one instruction for two locals, of which the second is on top of the stack
        variable = variable[-1]
    last = chain[-1]  # The lowest bit of an attribute load's argument marks a method call.
    return NameReference(
        scope,
        variable,
        tuple(names),
        is_store=last.opname == "STORE_ATTR",
        is_method_call=last.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and bool((last.arg or 0) & 1),
        has_no_arguments=next_instructions[0].opname == "CALL" and next_instructions[0].arg == 0,
        is_conditional=is_conditional,
        is_only_identity=next_instructions[0].opname in _NONE_TESTS or _is_attribute_assignment(next_instructions),
    )


def _is_attribute_assignment(instructions: Sequence[dis.Instruction]) -> bool:
    """Whether `instructions` store the value on top of the stack in an attribute of a variable."""
    if _get_scope(instructions[0]) != "local" or isinstance(instructions[0].argval, tuple):
        return False
    load_count = len(list(takewhile(lambda instruction: instruction.opname == "LOAD_ATTR", instructions[1:])))
    return any(instruction.opname == "STORE_ATTR" for instruction in instructions[1 + load_count :][:1])


def _find_conditional_offsets(instructions: Sequence[dis.Instruction]) -> set[int]:
    """Return the offsets of the instructions that a branch skips, or that follow a return."""
    offsets = set()
    branch_end = 0
    for instruction in instructions:
        if instruction.offset < branch_end:
            offsets.add(instruction.offset)
        if instruction.opname.startswith(_JUMPS):
            branch_end = max(branch_end, instruction.argval)
        elif instruction.opname == "RETURN_VALUE":
            branch_end = instructions[-1].offset + 1
    return offsets
