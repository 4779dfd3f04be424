"""An interpreter for pickles that imports nothing and calls nothing. Each call becomes an inert node."""

import pickletools
import struct
from typing import Any

from ckptsurgeon import limits
from ckptsurgeon.contents.pickle_nodes import ConstructionOpcode, Global, Instance, Python2String, describe_node
from ckptsurgeon.errors import build_corruption_error, translate_parse_errors
from ckptsurgeon.tensors.byte_sources import ByteSource, SourceReader

_WINDOW_BYTES = 1 << 18
_MAX_INLINE_BYTES = 264  # the longest opcode that `_interpret_pickle` decodes inline, such as a string of 255 bytes
_MAX_KEY_MEMBERS = 1000  # the members of a dict key, counting nested tuples
_MAX_KEY_INTEGER_BITS = 4096
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_CONSTANTS: dict[int, Any] = {0x29: (), 0x4E: None, 0x88: True, 0x89: False}  # by the opcode that pushes each
_COLLECTION_OPCODES = {"SETITEM", "SETITEMS", "APPEND", "APPENDS", "ADDITEMS", "LIST", "DICT", "EMPTY_SET", "FROZENSET"}
_OBJECT_OPCODES = {"BUILD", "NEWOBJ", "NEWOBJ_EX", "INST", "OBJ", "STACK_GLOBAL", "BYTEARRAY8"}
_MEMO_OPCODES = {"PUT", "BINPUT", "LONG_BINPUT", "GET", "BINGET", "LONG_BINGET"}
_unpack_uint32 = struct.Struct("<I").unpack_from
_unpack_int32 = struct.Struct("<i").unpack_from
_unpack_double = struct.Struct(">d").unpack_from
_UNSET = object()


class PickleReader:
    """Reads consecutive pickles from one source. Subclasses interpret persistent ids and known calls."""

    def __init__(self, source: ByteSource, scale: int = 1) -> None:
        """`scale` multiplies the limits on opcodes and objects."""
        self.source = source
        self._scale = scale
        self.protocol = 2
        self.stream = _BufferedCursor(source)

    def load_persistent_id(self, identifier: Any) -> Any:
        raise ValueError(f"the unexpected persistent id {describe_node(identifier)}")

    def build_call_node(self, opcode: ConstructionOpcode, constructor: Any, args: tuple[Any, ...]) -> Any:
        return Instance(opcode, constructor, args)

    def apply_state(self, target: Any, state: Any) -> None:
        _add_mutation(target, "BUILD", state)

    def load(self) -> Any:
        with translate_parse_errors(self.source.path, "its pickle"):
            return self._interpret_pickle()

    def _interpret_pickle(self) -> Any:
        """Interpret one pickle, and return its root node.

        The opcodes that make up nearly all of a checkpoint are decoded inline, in order of frequency, at several times
        the speed of `pickletools.genops`. A function call or a named constant for each opcode would slow this loop
        down, so it is not split. `_execute_rare_opcode` handles all other opcodes.
        """
        stack: list[Any] = []
        marks: list[int] = []
        memo: list[Any] = []
        push = stack.append
        pop = stack.pop
        # `window` buffers the source from `window_start` on. It is refilled when `offset` reaches `refill_offset`.
        window = b""
        window_start = self.stream.offset
        offset = 0
        refill_offset = 0
        object_count = 0
        for _ in range(self._scale * limits.MAX_PICKLE_OPCODES):
            if offset >= refill_offset:
                limits.validate_limit(
                    object_count, self._scale * limits.MAX_PICKLE_OBJECTS, "pickled objects", self.source.path
                )
                limits.validate_limit(
                    len(marks), limits.MAX_OBJECT_NESTING_DEPTH, "levels of nested objects", self.source.path
                )
                window_start += offset
                offset = 0
                window = self.stream.peek(window_start, _WINDOW_BYTES)
                refill_offset = len(window) - _MAX_INLINE_BYTES if len(window) == _WINDOW_BYTES else len(window)
            code = window[offset]
            offset += 1
            if code == 0x72 and _unpack_uint32(window, offset)[0] == len(memo):  # LONG_BINPUT
                memo.append(stack[-1])
                offset += 4
            elif code == 0x4B:  # BININT1
                push(window[offset])
                offset += 1
            elif code == 0x68 and memo[window[offset]] is not _UNSET:  # BINGET
                push(memo[window[offset]])
                offset += 1
            elif code == 0x28:  # MARK
                marks.append(len(stack))
            elif code == 0x58 and _unpack_uint32(window, offset)[0] < 256:  # BINUNICODE
                size = window[offset]  # the low byte of the length
                offset += 4 + size
                push(window[offset - size : offset].decode("utf-8", "surrogatepass"))
                object_count += 1
            elif code == 0x74:  # TUPLE
                start = marks.pop()
                stack[start:] = (tuple(stack[start:]),)
                object_count += 1
            elif code == 0x52:  # REDUCE
                args = pop()
                if type(args) is not tuple:
                    raise ValueError(f"call arguments of type {type(args).__name__}, expected a tuple")
                stack[-1] = self.build_call_node("REDUCE", stack[-1], args)
                object_count += 1
            elif 0x85 <= code <= 0x87:  # TUPLE1, TUPLE2, TUPLE3
                start = 0x84 - code  # -1, -2 or -3
                stack[start:] = (tuple(stack[start:]),)
                object_count += 1
            elif code in _CONSTANTS:
                push(_CONSTANTS[code])
            elif code == 0x4D:  # BININT2
                push(window[offset] | window[offset + 1] << 8)
                offset += 2
            elif code == 0x51:  # BINPERSID
                stack[-1] = self.load_persistent_id(stack[-1])
            elif code == 0x47:  # BINFLOAT
                push(_unpack_double(window, offset)[0])
                offset += 8
            elif code == 0x4A:  # BININT
                push(_unpack_int32(window, offset)[0])
                offset += 4
            elif code == 0x6A and memo[_unpack_uint32(window, offset)[0]] is not _UNSET:  # LONG_BINGET
                push(memo[_unpack_uint32(window, offset)[0]])
                offset += 4
            elif code == 0x94 or (code == 0x71 and window[offset] == len(memo)):  # MEMOIZE, BINPUT
                memo.append(stack[-1])
                offset += code == 0x71
            elif code == 0x7D or code == 0x5D:  # EMPTY_DICT, EMPTY_LIST
                push({} if code == 0x7D else [])
                object_count += 1
            elif code == 0x8C:  # SHORT_BINUNICODE
                size = window[offset]
                offset += 1 + size
                push(window[offset - size : offset].decode("utf-8", "surrogatepass"))
                object_count += 1
            elif code == 0x2E:  # STOP
                self.stream.offset = window_start + offset
                return pop()
            else:
                self.stream.offset = window_start + offset
                self._execute_rare_opcode(code, stack, marks, memo)
                offset = self.stream.offset - window_start
                object_count += 2  # rare opcodes count double towards the limit, since they are slower
        raise limits.build_limit_error(self._scale * limits.MAX_PICKLE_OPCODES, "pickle opcodes", self.source.path)

    def _execute_rare_opcode(self, code: int, stack: list[Any], marks: list[int], memo: list[Any]) -> None:
        if code not in _OPCODES:
            raise ValueError(f"the unknown opcode {code:#x}")
        opcode = _OPCODES[code]
        argument = self._read_argument(opcode)
        if opcode.name in _COLLECTION_OPCODES:
            _execute_collection_opcode(opcode.name, stack, marks)
        elif opcode.name in _OBJECT_OPCODES:
            self._execute_object_opcode(opcode.name, argument, stack, marks)
        elif opcode.name in _MEMO_OPCODES:
            self._execute_memo_opcode(opcode.name, argument, stack, memo)
        else:
            self._execute_stack_opcode(opcode.name, argument, stack, marks, memo)

    def _read_argument(self, opcode: pickletools.OpcodeInfo) -> Any:
        if opcode.name in ("GLOBAL", "INST"):
            module = self.stream.readline()[:-1].decode()
            name = self.stream.readline()[:-1].decode()
            return Global(module, name)
        return opcode.arg.reader(self.stream) if opcode.arg else None  # type: ignore[arg-type]

    def _execute_object_opcode(self, name: str, argument: Any, stack: list[Any], marks: list[int]) -> None:
        match name:
            case "BUILD":
                state = stack.pop()
                self.apply_state(stack[-1], state)
            case "NEWOBJ":
                args = _require_argument_tuple(stack.pop())
                stack[-1] = self.build_call_node("NEWOBJ", stack[-1], args)
            case "NEWOBJ_EX":
                kwargs = stack.pop()
                args = _require_argument_tuple(stack.pop())
                stack[-1] = Instance("NEWOBJ_EX", stack[-1], (args, kwargs))
            case "INST":
                arguments = _pop_to_mark(stack, marks)
                stack.append(Instance("OBJ", argument, tuple(arguments)))
            case "OBJ":
                constructor, *arguments = _pop_to_mark(stack, marks)
                stack.append(Instance("OBJ", constructor, tuple(arguments)))
            case "STACK_GLOBAL":
                qualified_name = stack.pop()
                module = stack.pop()
                if type(module) is not str or type(qualified_name) is not str:
                    raise ValueError(
                        f"a module of type {type(module).__name__} and a class name of type "
                        f"{type(qualified_name).__name__}, expected str"
                    )
                stack.append(Global(module, qualified_name))
            case "BYTEARRAY8":
                stack.append(Instance("REDUCE", Global("builtins", "bytearray"), (bytes(argument),)))

    def _execute_memo_opcode(self, name: str, memo_index: int, stack: list[Any], memo: list[Any]) -> None:
        if name.endswith("PUT"):
            if not 0 <= memo_index <= self._scale * limits.MAX_PICKLE_OPCODES:
                raise ValueError(f"the memo index {memo_index}, which is out of range")
            memo.extend([_UNSET] * (memo_index + 1 - len(memo)))
            memo[memo_index] = stack[-1]
        elif memo_index < 0 or memo[memo_index] is _UNSET:
            raise ValueError(f"a reference to the unset memo index {memo_index}")
        else:
            stack.append(memo[memo_index])

    def _execute_stack_opcode(
        self, name: str, argument: Any, stack: list[Any], marks: list[int], memo: list[Any]
    ) -> None:
        """Execute an opcode that pushes a literal, manipulates the stack, or frames the pickle."""
        match name:
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                raw = argument.encode("latin-1")
                stack.append(argument if raw.isascii() else Python2String(raw.decode("utf-8", "surrogateescape")))
            case "POP" if marks and marks[-1] == len(stack):
                marks.pop()
            case "POP":
                self._record_shared_arguments(stack.pop(), memo)
            case "POP_MARK":
                _pop_to_mark(stack, marks)
            case "DUP":
                stack.append(stack[-1])
            case "PROTO":
                if argument > 5:
                    raise ValueError(f"the unknown protocol {argument}")
                self.protocol = max(self.protocol, argument)
            case "FRAME":
                pass
            case "PERSID" | "EXT1" | "EXT2" | "EXT4" | "NEXT_BUFFER" | "READONLY_BUFFER":
                raise ValueError(f"the opcode {name}, which refers to an object outside the file")
            case _:  # numbers, strings, bytes and GLOBAL
                stack.append(argument)

    def _record_shared_arguments(self, discarded: Any, memo: list[Any]) -> None:
        """Record which arguments of the object `discarded` are the same in each call to its `__reduce__`.

        A pickler reduces an object twice if its arguments refer to it. It then pops the outer call, `discarded`,
        and gets the inner one from the memo.
        """
        if type(discarded) is not Instance:
            return
        start_offset = self.stream.offset
        opcode = _OPCODES.get(self.stream.read(1)[0])
        if opcode and opcode.arg and opcode.name.endswith("GET"):
            retained = memo[opcode.arg.reader(self.stream)]  # type: ignore[arg-type]
            if type(retained) is Instance:
                argument_pairs = enumerate(zip(discarded.args, retained.args, strict=False))
                retained.cyclic_argument_indices = tuple(
                    index for index, (outer, inner) in argument_pairs if outer is inner
                )
        self.stream.offset = start_offset


class _BufferedCursor(SourceReader):
    """A buffered cursor. It checks a length against the file and the limits before allocating memory for it."""

    def __init__(self, source: ByteSource) -> None:
        super().__init__(source)
        self._buffer = b""
        self._buffer_start = 0

    def peek(self, offset: int, size: int) -> bytes:
        """Buffer and return up to `size` bytes at `offset`, without moving the cursor."""
        if offset >= self.source.size:
            raise build_corruption_error(
                self.source.path, f"it is truncated: its pickle ends after {self.source.size:,} bytes"
            )
        limits.validate_limit(offset, limits.MAX_PICKLE_BYTES, "bytes of pickle", self.source.path)
        self._buffer = self.source.read(offset, size)
        self._buffer_start = offset
        return self._buffer

    def readline(self) -> bytes:
        size = _WINDOW_BYTES
        while (end := self._buffer.find(b"\n", self.offset - self._buffer_start)) < 0:
            limits.validate_limit(size, limits.MAX_HEADER_BYTES, "bytes in a line", self.source.path)
            if len(self.peek(self.offset, size)) < size and b"\n" not in self._buffer:
                raise build_corruption_error(
                    self.source.path, f"it is truncated: its pickle ends after {self.source.size:,} bytes"
                )
            size *= 4
        return self.read(end + 1 + self._buffer_start - self.offset)

    def read(self, size: int = -1) -> bytes:
        offset = self.offset - self._buffer_start
        if not 0 <= offset <= len(self._buffer) - size:
            if self.offset + size > self.source.size:
                raise build_corruption_error(
                    self.source.path, f"it is truncated: its pickle ends after {self.source.size:,} bytes"
                )
            limits.validate_limit(self.offset + size, limits.MAX_PICKLE_BYTES, "bytes of pickle", self.source.path)
            return super().read(size)
        self.offset += size
        return self._buffer[offset : offset + size]


def _execute_collection_opcode(name: str, stack: list[Any], marks: list[int]) -> None:
    match name:
        case "SETITEM":
            value = stack.pop()
            key = stack.pop()
            _set_items(stack[-1], [key, value])
        case "SETITEMS":
            items = _pop_to_mark(stack, marks)
            _set_items(stack[-1], items)
        case "APPEND" | "APPENDS":
            items = _pop_to_mark(stack, marks) if name == "APPENDS" else [stack.pop()]
            if type(stack[-1]) is list:
                stack[-1].extend(items)
            else:
                _add_mutation(stack[-1], "APPENDS", items)
        case "ADDITEMS":
            items = _pop_to_mark(stack, marks)
            _add_mutation(stack[-1], "ADDITEMS", items)
        case "LIST":
            stack.append(_pop_to_mark(stack, marks))
        case "DICT":
            items = _pop_to_mark(stack, marks)
            stack.append({})
            _set_items(stack[-1], items)
        case "EMPTY_SET":
            stack.append(Instance("EMPTY_SET", None, ()))
        case "FROZENSET":
            stack.append(Instance("FROZENSET", None, tuple(_pop_to_mark(stack, marks))))


def _pop_to_mark(stack: list[Any], marks: list[int]) -> list[Any]:
    start = marks.pop()
    items = stack[start:]
    del stack[start:]
    return items


def _require_argument_tuple(args: Any) -> tuple[Any, ...]:
    if type(args) is not tuple:
        raise ValueError(f"call arguments of type {type(args).__name__}, expected a tuple")
    return args


def _add_mutation(target: Any, kind: Any, payload: Any) -> None:
    """Record an opcode that modifies the `Instance` `target`, such as BUILD or APPENDS."""
    if type(target) is not Instance:
        raise ValueError(f"{kind} on a {type(target).__name__}, where an object was expected")
    if not isinstance(target.mutations, list):
        target.mutations = []
    if kind != "BUILD" and target.mutations and target.mutations[-1][0] == kind:  # picklers write batches of 1000
        target.mutations[-1][1].extend(payload)
    else:
        target.mutations.append((kind, payload))


def _set_items(target: Any, items: list[Any]) -> None:
    if len(items) % 2:
        raise ValueError(f"{len(items)} keys and values for a dict, expected an even count")
    if type(target) is not dict:
        _add_mutation(target, "SETITEMS", items)
        return
    keys = items[::2]
    for key in keys:
        if type(key) is not str:
            _validate_key_size(key)
    target.update(zip(keys, items[1::2], strict=True))


def _validate_key_size(key: Any) -> None:
    """Raise if the dict `key` is too large to hash safely.

    Hashing a deep tuple overflows the C stack, and hashing one with shared members takes exponential time.
    """
    pending = [key]
    for member in pending:  # breadth-first traversal: the loop appends the members of tuples to `pending`
        if type(member) is tuple:
            pending.extend(member[: _MAX_KEY_MEMBERS + 1])
        if len(pending) > _MAX_KEY_MEMBERS:
            raise ValueError(f"a dict key of more than {_MAX_KEY_MEMBERS} members")
        if type(member) is int and member.bit_length() > _MAX_KEY_INTEGER_BITS:
            raise ValueError(f"a dict key with an integer of more than {_MAX_KEY_INTEGER_BITS} bits")
