"""Limits on the density of the code, which ruff has no rules for."""

import ast

import pytest
from helpers import ROOT

MAX_BRANCH_COUNT = 20
# The pickle interpreter's opcode dispatch is one flat loop, because a call for each opcode would slow it down.
EXEMPT_FUNCTIONS = {"_interpret_pickle"}
SOURCE_DIRECTORIES = ("ckptsurgeon", "tests", "benchmarks", "examples", "fixtures")


def count_branches(function):
    """Unlike ruff's C901, this counts comprehensions, conditional expressions and boolean operators."""
    branch_count = 0
    for node in ast.walk(function):
        match node:
            case ast.If() | ast.IfExp() | ast.For() | ast.While() | ast.ExceptHandler() | ast.match_case():
                branch_count += 1
            case ast.comprehension(ifs=conditions):
                branch_count += 1 + len(conditions)
            case ast.BoolOp(values=operands):
                branch_count += len(operands) - 1
    return branch_count


def is_swap(targets, values):
    return sorted(map(ast.unparse, targets)) == sorted(map(ast.unparse, values))


def iter_violations(source):
    """Yield the line number and the description of each violation in `source`."""
    loop_condition_nodes = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.While(test=condition):
                loop_condition_nodes.update(ast.walk(condition))
            case ast.FunctionDef(name=name) if name not in EXEMPT_FUNCTIONS and count_branches(node) > MAX_BRANCH_COUNT:
                yield node.lineno, "too many branches"
            case ast.Assign(targets=[ast.Tuple(targets)], value=ast.Tuple(values)) if not is_swap(targets, values):
                yield node.lineno, "packed assignment"
            case ast.NamedExpr() if node not in loop_condition_nodes:
                yield node.lineno, "assignment expression outside a loop condition"


@pytest.mark.parametrize("directory", SOURCE_DIRECTORIES)
def test_source_has_no_dense_statements(directory):
    violations = [
        f"{path.relative_to(ROOT)}:{line_number}: {description}"
        for path in (ROOT / directory).rglob("*.py")
        for line_number, description in iter_violations(path.read_text("utf-8"))
    ]
    assert violations == []


@pytest.mark.parametrize(
    ("source", "violation_count"),
    [
        ("a, b = 1, []", 1),
        ("a, b = b, a", 0),
        ("a, b = divmod(7, 2)", 0),
        ("if a := read(): pass", 1),
        ("while a := read(): pass", 0),
        ("def f(a): return " + " or ".join("a" * (MAX_BRANCH_COUNT + 1)), 0),
        ("def f(a): return " + " or ".join("a" * (MAX_BRANCH_COUNT + 2)), 1),
    ],
)
def test_style_checker_detects_violations(source, violation_count):
    assert len(list(iter_violations(source))) == violation_count
