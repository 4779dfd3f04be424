"""Writing inert nodes as a pickle. The standard pickler cannot, since it imports each class."""

import pickle
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.contents.pickle_nodes import Global, Instance, Python2String, Unpicklable
from ckptsurgeon.errors import SurgeryError


@dataclass(slots=True)
class PersistentId:
    identifier: Any


def dump_nodes(root: Any, protocol: int, replacements: Mapping[int, Any], expand: Callable[[Any], Any]) -> bytes:
    """Return the pickle of the graph at `root`.

    Only opcodes that `weights_only=True` accepts are used, except for nodes that were read from other opcodes.

    Args:
        protocol: The protocol to declare. It does not affect the choice of opcodes.
        replacements: Maps a node's id to the node to write instead, wherever it is referred to.
        expand: Converts a tensor or storage node to the calls that rebuild it.
    """
    return _PickleWriter(protocol, replacements, expand).dump_root(root)


class _PickleWriter:
    def __init__(self, protocol: int, replacements: Mapping[int, Any], expand: Callable[[Any], Any]) -> None:
        self.replacements = replacements
        self.expand = expand
        self.buffer = bytearray(pickle.PROTO + bytes([protocol]))
        # By key: the opcode that gets the node from the memo, and the node, retained so that its id is not reused.
        self.memo: dict[Any, tuple[bytes, Any]] = {}
        self.call_counts: dict[int, int] = {}  # by the id of an instance: its calls whose arguments are being written

    def dump_root(self, root: Any) -> bytes:
        # Each compound node is a generator of its children, so that depth costs no Python stack.
        pending: list[Iterator[Any]] = [iter([root])]
        while pending:
            for node in pending[-1]:
                children = self._write_node(node)
                if children is not None:
                    pending.append(children)
                    limits.validate_limit(
                        len(pending), limits.MAX_OBJECT_NESTING_DEPTH, "levels of nested objects", "The checkpoint"
                    )
                    break
            else:
                pending.pop()
        return bytes(self.buffer + pickle.STOP)

    def _write_node(self, node: Any) -> Iterator[Any] | None:
        """Write an atomic or memoised `node`. For any other node, return the generator that writes it."""
        node_type = type(node)
        if node is None or node_type in (int, bool, float):
            self.buffer += pickle.dumps(node, 2)[2:-1]  # without PROTO and STOP
        elif node_type in (str, bytes, Global, Python2String):
            # NumPy uses a pickled bytes object as an array's buffer, so equal ones must not become one object.
            key = node
            if node_type is not str:
                key = id(node) if node_type is bytes else (node_type, node)
            if not self._write_memo_reference(key):
                self.buffer += self._encode_atom(node)
                self._memoize_node(key, node)
        else:
            node = self.replacements.get(id(node), node)
            if not self._write_memo_reference(id(node)):
                return self._write_compound_node(node, node)
        return None

    def _write_memo_reference(self, key: Any) -> bool:
        """Write a reference to the memo if `key` is in it, and return whether it is."""
        memo_entry = self.memo.get(key)
        if memo_entry is None:
            return False
        self.buffer += memo_entry[0]
        return True

    def _memoize_node(self, key: Any, node: Any) -> None:
        memo_index = len(self.memo)
        if memo_index < 256:
            argument = bytes([memo_index])
            self.buffer += pickle.BINPUT + argument
            self.memo[key] = pickle.BINGET + argument, node
        else:
            argument = struct.pack("<I", memo_index)
            self.buffer += pickle.LONG_BINPUT + argument
            self.memo[key] = pickle.LONG_BINGET + argument, node

    def _encode_atom(self, node: str | bytes | Global) -> bytes:
        if isinstance(node, Global):
            if not str(node).isprintable():
                return self._encode_atom(node.module) + self._encode_atom(node.name) + pickle.STACK_GLOBAL
            return pickle.GLOBAL + f"{node.module}\n{node.name}\n".encode()
        if isinstance(node, bytes):
            return pickle.BINBYTES + struct.pack("<I", len(node)) + node
        if isinstance(node, Python2String):
            raw = node.encode("utf-8", "surrogateescape")
            if len(raw) < 256:
                return pickle.SHORT_BINSTRING + bytes([len(raw)]) + raw
            return pickle.BINSTRING + struct.pack("<i", len(raw)) + raw
        raw = node.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<I", len(raw)) + raw

    def _write_compound_node(self, node: Any, memo_node: Any) -> Iterator[Any]:
        """Return a generator that writes `node` and yields its children. An instance is memoised as `memo_node`."""
        if isinstance(node, tuple):
            return self._write_tuple(node)
        if isinstance(node, (list, dict)):
            return self._write_collection(node)
        if isinstance(node, Instance):
            return self._write_instance(node, memo_node)
        if isinstance(node, PersistentId):
            return self._write_persistent_id(node)
        if isinstance(node, Unpicklable):
            raise SurgeryError(
                f"A {type(node.original).__name__} cannot be saved: {node.reason}.", "Drop that value first."
            )
        return self._write_compound_node(self.expand(node), node)

    def _write_persistent_id(self, node: PersistentId) -> Iterator[Any]:
        yield node.identifier
        self.buffer += pickle.BINPERSID

    def _write_tuple(self, node: tuple[Any, ...]) -> Iterator[Any]:
        if not node:
            self.buffer += pickle.EMPTY_TUPLE
            return
        self.buffer += pickle.MARK
        yield from node
        self.buffer += pickle.TUPLE
        self._memoize_written_node(node)

    def _memoize_written_node(self, node: Any) -> bool:
        """Memoise `node`, which has just been written, and return True.

        If a reference cycle has already memoised the node, replace this copy with that one, and return False.
        """
        if id(node) not in self.memo:
            self._memoize_node(id(node), node)
            return True
        self.buffer += pickle.POP + self.memo[id(node)][0]
        return False

    def _write_collection(self, node: list[Any] | dict[Any, Any]) -> Iterator[Any]:
        self.buffer += pickle.EMPTY_LIST if isinstance(node, list) else pickle.EMPTY_DICT
        self._memoize_node(id(node), node)
        if node:
            self.buffer += pickle.MARK
            yield from node if isinstance(node, list) else chain.from_iterable(node.items())
            self.buffer += pickle.APPENDS if isinstance(node, list) else pickle.SETITEMS

    def _write_instance(self, node: Instance, memo_node: Any) -> Iterator[Any]:
        call_count = self.call_counts.get(id(memo_node), 0)
        self.call_counts[id(memo_node)] = call_count + 1
        # A second call means that the arguments refer to the object, and a third that their copies do too.
        args = _copy_arguments(node) if call_count == 1 else node.args
        if node.opcode in ("OBJ", "FROZENSET"):
            self.buffer += pickle.MARK
        if node.opcode not in ("EMPTY_SET", "FROZENSET"):
            yield node.constructor
        yield from (args,) if node.opcode in ("REDUCE", "NEWOBJ") else args
        self.buffer += getattr(pickle, node.opcode)
        self.call_counts.pop(id(memo_node), None)
        if not self._memoize_written_node(memo_node):
            return
        for step, payload in node.mutations:
            if step == "BUILD":
                yield payload
            else:
                self.buffer += pickle.MARK
                yield from payload
            self.buffer += getattr(pickle, step)


def _copy_arguments(node: Instance) -> tuple[Any, ...]:
    """Return the arguments of `node` for a call nested in those arguments, which are still empty at that time.

    A constructor that consumes a collection, as `set` does, needs a filled copy. One that retains it needs no copy.
    """
    return tuple(
        argument.copy()
        if isinstance(argument, (list, dict)) and index not in node.cyclic_argument_indices
        else argument
        for index, argument in enumerate(node.args)
    )
