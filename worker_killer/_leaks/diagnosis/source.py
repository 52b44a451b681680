"""An index of the names in the program's code objects, and of the lines that use them."""

import dis
import operator
import os
import sys
import types
from collections.abc import Iterable
from itertools import compress, filterfalse, repeat

from ..._core.log import escape_text
from ..._system.sources import is_app_source
from .throttle import Throttle

MAX_LIBRARY_FUNCTIONS = 20  # that are disassembled for one name
_INSERTERS = {"append", "appendleft", "add", "extend", "insert", "setdefault", "update", "put", "put_nowait", "write"}

Locations = list[tuple[types.CodeType, int]]


def format_location(code: types.CodeType, line: int) -> str:
    """Return "file:line", with the file relative to `sys.path`."""
    file = code.co_filename
    directories = [os.path.abspath(directory) + os.sep for directory in sys.path if type(directory) is str]
    prefix = max((directory for directory in directories if file.startswith(directory)), key=len, default="")
    return f"{escape_text(file.removeprefix(prefix), 120)}:{line}"


class Source:
    """Attributes and classes can be named after data. Only a name that some code contains is safe to print."""

    def __init__(self, codes: Iterable[types.CodeType], throttle: Throttle) -> None:
        self._throttle = throttle
        self._codes = list(codes)
        for index, code in enumerate(self._codes):  # the list grows during iteration
            if not index & 63:
                throttle()
            for constant in code.co_consts:
                if type(constant) is types.CodeType:
                    self._codes.append(constant)
        self._is_used_by_name: dict[str, bool] = {}

    def has_name(self, name: object) -> bool:
        if type(name) is not str or not name.isidentifier():
            return False
        if name not in self._is_used_by_name:
            self._is_used_by_name[name] = any(self._iter_codes_with(name, "co_names"))
        return self._is_used_by_name[name]

    def has_class(self, name: str) -> bool:
        if self.has_name(name):
            return True
        return any(name in code.co_qualname.split(".") for code in self._iter_codes_with(name, "co_qualname"))

    def _iter_codes_with(self, name: str, attribute: str) -> Iterable[types.CodeType]:
        """Yield the code objects whose `attribute` contains `name`, except generated ones."""
        for start in range(0, len(self._codes), 1000):
            self._throttle()
            batch = self._codes[start : start + 1000]
            matches = compress(batch, map(operator.contains, map(operator.attrgetter(attribute), batch), repeat(name)))
            yield from filterfalse(is_generated, matches)

    def find_uses(self, name: str, related: set[str], files: set[str]) -> Locations:
        """Return the best-ranked lines that use `name`, in `files` or in code that uses a name in `related`."""
        codes = [
            code
            for code in self._iter_codes_with(name, "co_names")
            if code.co_filename in files or related.intersection((*code.co_names, *code.co_qualname.split(".")))
        ]
        codes = [code for code in codes if is_app_source(code.co_filename)] or codes[:MAX_LIBRARY_FUNCTIONS]
        uses = [(rank, code, line) for code in codes for rank, line in self._rank_lines(code, name)]
        best = max((rank for rank, _, _ in uses), default=None)
        return [(code, line) for rank, code, line in uses if rank == best]

    def find_uses_in(self, code: types.CodeType, name: str) -> Locations:
        lines = self._rank_lines(code, name)
        return [(code, max(lines, key=lambda use: use[0])[1] if lines else code.co_firstlineno)]

    def _rank_lines(self, code: types.CodeType, name: str) -> list[tuple[int, int]]:
        """Return (rank, line) for each use of `name`: 2 if the line appends, 0 in a constructor, otherwise 1."""
        use_lines, insert_lines = [], set()
        for index, instr in enumerate(dis.get_instructions(code)):
            if not index & 63:
                self._throttle()
            line = instr.positions and instr.positions.lineno
            if not line:
                continue
            names = () if "CONST" in instr.opname else instr.argval if type(instr.argval) is tuple else (instr.argval,)
            if name in names:
                use_lines.append(line)
            if instr.opname == "STORE_SUBSCR" or instr.argrepr == "+=" or not _INSERTERS.isdisjoint(names):
                insert_lines.add(line)
        return [(2 if line in insert_lines else int(code.co_name != "__init__"), line) for line in use_lines]


def is_generated(code: types.CodeType) -> bool:
    """Return True for generated code, such as a dataclass's, whose names may come from data."""
    return code.co_filename.startswith("<") and not code.co_filename.startswith("<frozen")
