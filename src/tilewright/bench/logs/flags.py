"""The settings of one call as text, wherever they were written, and the values that they stand for."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

from tilewright.arrays.dtypes import c64, c128, e4m3, f16, f32, f64, i8, i32
from tilewright.products.bench_lines import TYPE_NAMES

Meaning = TypeVar("Meaning")

DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
_SHORT = {"h": f16, "s": f32, "d": f64, "c": c64, "z": c128, "i": i32}
_SHORT |= {"half": f16, "fp16": f16, "float": f32, "fp32": f32, "double": f64, "fp64": f64, "fp8": e4m3, "s8": i8}
_TYPES = {each: name for dtype, name in TYPE_NAMES.items() for each in (name, dtype.name, dtype.long_name)}
_TYPES |= {spelling: TYPE_NAMES[dtype] for spelling, dtype in _SHORT.items()}
_OPERATIONS = {"n": "N", "t": "T", "c": "C", "111": "N", "112": "T", "113": "C", "false": "N", "true": "T"}
OFF = frozenset({"0", "false", "no", "none", ""})
_SWITCH = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(OFF, False)
_DIGITS = 18  # so that every size fits in 64 bits


class UnreadableError(ValueError):
    """Text that should describe a product does not, or describes one that we cannot compute."""


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def quoted(text: str) -> str:
    """Short, and with nothing in it that a terminal would obey."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


@lru_cache(1 << 14)  # which also makes a long log's problems share their numbers
def _whole(text: str) -> int | None:
    digits = text.removeprefix("+").removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) <= _DIGITS else None


@lru_cache(1 << 8)
def _real(text: str) -> float | None:
    with suppress(ValueError):
        return math.nan if text.lower() == ".nan" else float(text)
    return None


class Flags(dict[str, str]):
    """By lower-case name. A value is only looked at when it is asked for, so one that does not matter may be odd."""

    def every(self, name: str) -> list[str]:
        """The values of an option that may have been repeated."""
        return [*self.get(f"{name} before", "").split("\0")[:-1], self[name]]

    def refusal(self, name: str, wanted: str) -> UnreadableError:
        hint = " (shell variables are not expanded)" * ("$" in self[name])
        return UnreadableError(f"{name} is {quoted(self[name])}, but must be {wanted}{hint}")

    def size(self, name: str, default: int) -> int:
        if (size := _whole(self[name]) if name in self else default) is None:
            raise self.refusal(name, f"a whole number from 0 to 10^{_DIGITS} - 1")
        return size

    def integer(self, name: str, default: int) -> int:
        if not (text := self.get(name, "")).startswith("-"):
            return self.size(name, default)
        if (size := _whole(text[1:])) is None:
            raise self.refusal(name, "a whole number")
        return -size

    def real(self, name: str, default: float) -> float:
        if name not in self:
            return default
        if (number := _real(self[name])) is None:
            raise self.refusal(name, "a number")
        return number

    def choice(
        self, name: str, meanings: Mapping[str, Meaning], default: Meaning, offered: Iterable[str] = ()
    ) -> Meaning:
        if name not in self:
            return default
        try:
            return meanings[self[name].lower()]
        except KeyError:
            raise self.refusal(name, f"one of {', '.join(offered or meanings)}") from None

    def switch(self, name: str) -> bool:
        return self.choice(name, _SWITCH, False, "01")

    def operation(self, name: str) -> str:
        return self.choice(name, _OPERATIONS, "N", "NTC")

    def type_name(self, name: str, default: str) -> str:
        """The vendors' long name for it."""
        return _TYPES.get(self.get(name, "")) or self.choice(name, _TYPES, default, DTYPES)


class Syntax:
    """A benchmark tool's options.

    Each is named as the tool spells it, after any others that mean the same: `-m=--sizem`. One that ends in `?` may
    lack its value. Those that are `refused` change the arithmetic in ways that we do not support, unless they are off.
    """

    def __init__(self, valued: str, switches: str, refused: str) -> None:
        self._options: dict[str, tuple[str, bool, bool]] = {}  # its name; whether it may have a value; and must
        for group in (*valued.split(), *switches.split()):
            spellings, has_value = group.rstrip("?").lower().split("="), group in valued.split()
            meaning = spellings[0].lstrip("-"), has_value, has_value and not group.endswith("?")
            self._options |= dict.fromkeys(spellings, meaning)
        self.names = {spelling.lstrip("-"): name for spelling, (name, _, _) in self._options.items()}
        self._refused = {spelling.lstrip("-").lower(): spelling for spelling in refused.split()}
        groups = (each.rstrip("?") for each in (*valued.split(), *switches.split()))
        self.offered = [each.replace("=", "|") for each in groups if each not in refused.split()]

    def parse(self, words: list[str]) -> Flags:
        """As the tools do: whole words only, and the last of a repeated option counts."""
        flags, at, end = Flags(), 0, len(words)
        while at < end:
            word = words[at]
            if not (option := self._options.get(word) or self._options.get(word.lower())):
                raise _stray(words, at)
            (name, may, must), at = option, at + 1
            if must and at == end:
                raise UnreadableError(f"{word} needs a value")
            if must or (may and at < end and not words[at].startswith("-")):
                if name in flags:
                    flags[f"{name} before"] = flags.get(f"{name} before", "") + flags[name] + "\0"
                flags[name], at = words[at], at + 1
            else:
                flags[name] = "1"
        return flags

    def refuse_unsupported(self, flags: Flags) -> None:
        for name in sorted(self._refused.keys() & flags):
            if flags[name].lower() not in OFF:
                raise UnreadableError(f"{self._refused[name]} is not supported")


def _stray(words: list[str], at: int) -> UnreadableError:
    word, before = words[at], " ".join(words[max(at - 2, 0) : at])
    if word.startswith("-"):
        return UnreadableError(f"unknown option {quoted(word)}")
    hint = ": shell variables are not expanded" * ("$" in word)
    return UnreadableError(f"unexpected {quoted(word)}{f' after {quoted(before)}' * bool(before)}{hint}")
