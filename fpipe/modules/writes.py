"""Reads from bytecode which names some functions change in place, and which they only write to."""

import dis
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, islice, pairwise, takewhile
from types import CodeType
from typing import Any, NamedTuple

_METHODS = {  # that change their object
    *("append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove", "clear", "sort"),
    *("reverse", "rotate", "update", "setdefault", "add", "discard", "difference_update", "intersection_update"),
    *("move_to_end", "subtract", "fill", "partition", "__setitem__", "__delitem__"),
}
_FUNCTIONS = {  # that change an argument
    *("setattr", "delattr", "setitem", "next", "shuffle", "heappush", "heappop", "heapreplace", "heappushpop"),
    *("insort", "at", "put", "put_along_axis", "putmask", "place", "copyto", "fill_diagonal", "out="),
}
_ADDERS = {"append", "appendleft", "extend", "add", "update"}
_STORES = {"STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"}
_ACCESSORS = {"get", "setdefault", "values", "items", "getattr", "choice", "reshape", "ravel", "view", "from_numpy"}


class _Use(NamedTuple):
    name: str  # that of a local variable begins with a dot
    span: Any  # in the source


@dataclass
class _Statement:
    uses: list[_Use] = field(default_factory=list)  # other than for a length
    aliases: set[str] = field(default_factory=set)  # the variables that it binds to what may be a part of one of those
    changes: set[str] = field(default_factory=set)  # the names through which it assigns, or applies `+=` or its kin

    def names(self, span: Any = None) -> set[str]:
        return {use.name for use in self.uses if span is None or _within(use.span, span)}


def only_written(code: CodeType) -> set[str]:
    """The names that occur only as in `name.append(x)`, `name[i] = x` or `self.name += x`, so that no value leaves."""
    instructions = [x for x in dis.get_instructions(code) if x.positions and None not in x.positions]
    adders = {_start(x) for x in instructions if x.opname in ("LOAD_ATTR", "LOAD_METHOD") and x.argval in _ADDERS}
    dropped = {_start(x) for x, then in pairwise(instructions) if "CALL" in x.opname and then.opname == "POP_TOP"}
    stores = [x for x in instructions if x.opname in _STORES]
    targets = (adders & dropped) | set(map(_start, stores))
    named = [(name, _start(x) in targets) for x in instructions for name in _names(code, x)]
    return {name for name, is_target in named if is_target} - {name for name, is_target in named if not is_target}


def computes_names(code: CodeType) -> bool:
    """Whether it may read an attribute that it does not name. `getattr(config, "name", None)` does not."""
    instructions = list(dis.get_instructions(code)) if "getattr" in code.co_names else []
    calls = (instructions[at:] for at, x in enumerate(instructions) if x.argval == "getattr")
    return not ({"attrgetter", "vars", "__dict__", "globals"}.isdisjoint(code.co_names) and all(map(_has_name, calls)))


def _has_name(call: list[dis.Instruction]) -> bool:
    """Whether these begin with a call whose arguments begin as in `(a.b, "name"`, and not as in `(a.b, "name" + c`."""
    arguments = takewhile(lambda x: not _within(call[0].positions, x.positions), call[1:])
    rest = list(dropwhile(lambda x: x.opname == "LOAD_ATTR", islice(arguments, 1, None)))
    if not rest or call[1].opname.count("LOAD") > 1:  # Python 3.13 may load the object and the name at once.
        return False
    is_constant = rest[0].opname == "LOAD_CONST"
    return is_constant and not any(_within(rest[0].positions, x.positions) for x in rest[1:])


def _start(instruction: Any) -> tuple[int, int]:
    """Where its expression begins, which is the same for `a`, `a.b` and `a.b[i]`."""
    return instruction.positions.lineno, instruction.positions.col_offset


def changed_names(codes: Iterable[CodeType]) -> set[str]:
    """The names through which the code may change an object: itself, by an alias, or in a function that it calls."""
    parsed = [(code, list(_statements(code))) for code in codes]
    methods, functions, found, size = set(_METHODS), set(_FUNCTIONS), set[str](), -1
    while size != (size := len(methods) + len(functions)):
        for code, statements in parsed:
            found |= (changed := _changed(statements, methods, functions))
            for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                if name in changed or f".{name}" in changed:
                    (methods if name in ("self", "cls") else functions).add(_name_of(code))
    return found


def _changed(statements: list[_Statement], methods: set[str], functions: set[str]) -> set[str]:
    changed = {name for each in statements for name in each.changes}
    for each in statements:
        for name, span in each.uses:
            if name in functions:
                changed |= each.names()
            elif name in methods or (name.endswith("_") and not name.endswith("__")):
                changed |= each.names(span)
    while aliased := {name for each in statements if each.aliases & changed for name in each.names()} - changed:
        changed |= aliased
    return changed


def _statements(code: CodeType) -> Iterator[_Statement]:
    """A statement ends where it stores or drops a value. The targets of one assignment share what it uses."""
    yield (statement := _Statement())
    latest, has_ended = "", False  # the operation that made the latest value
    for instruction in dis.get_instructions(code):
        operation, span, names = instruction.opname, instruction.positions, _names(code, instruction)
        if operation.startswith(("STORE_", "DELETE_", "POP_TOP", "RETURN_")):
            targets, names = (names[:1], names[1:]) if "LOAD" in operation else (names, [])
            if any(word in operation for word in ("ATTR", "SUBSCR", "SLICE")):
                statement.changes |= statement.names(span)
            if latest == "in place":
                statement.changes.update(targets)
            elif latest != "arithmetic" and (latest != "call" or statement.names() & _ACCESSORS):
                statement.aliases.update(targets)
            has_ended = True
        elif operation == "BINARY_OP" and instruction.argrepr != "[]":
            latest = "in place" if instruction.argrepr.endswith("=") else "arithmetic"
        elif operation.startswith("CALL"):
            latest, inside = "call", [use for use in statement.uses if _within(use.span, span)]
            if 0 < len(inside) <= 3 and inside[0].name == "len":
                del statement.uses[-len(inside) :]
        elif operation.startswith(("LOAD_", "BINARY_", "FOR_ITER")):
            latest = "part"
        if names and operation.startswith(("LOAD_", "STORE_", "KW_NAMES")):
            if has_ended:
                yield (statement := _Statement())
            is_pair = operation.count("FAST") == 2  # two instructions in one, with the span of the first
            statement.uses += [_Use(name, dis.Positions() if is_pair else span) for name in names]
            has_ended = False


def _names(code: CodeType, instruction: dis.Instruction) -> list[str]:
    """The variables, attributes and keys that an instruction has, and the keywords of a call."""
    operation = instruction.opname
    argument = code.co_consts[instruction.arg or 0] if operation == "KW_NAMES" else instruction.argval
    argument = _name_of(argument) if type(argument) is CodeType else argument
    form = ".{}" if "FAST" in operation else "{}=" if type(argument) is tuple else "{}"
    return [form.format(name) for name in (argument if type(argument) is tuple else [argument]) if type(name) is str]


def _name_of(code: CodeType) -> str:
    """A comprehension or a lambda has none of its own."""
    return f"{code.co_name}{code.co_firstlineno}" if code.co_name.startswith("<") else code.co_name


def _within(inner: Any, outer: Any) -> bool:
    """Whether one span of the source lies in another. That is assumed if either is not known."""
    if None in (*inner, *outer):
        return True
    starts = (outer.lineno, outer.col_offset) <= (inner.lineno, inner.col_offset)
    return bool(starts and (inner.end_lineno, inner.end_col_offset) <= (outer.end_lineno, outer.end_col_offset))
