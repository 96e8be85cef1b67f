"""Reads a cell of a file of shapes, with its numbers as spreadsheets write them."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Any

from rocke._errors import ArgumentError

_BLANK = ("", "none", "null", "na", "n/a", "nan", "-")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.'\u2019\s_])\d{3}(\1\d{3})*")
_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d{0,30})?|[.,]\d{1,30})(e[+-]?\d{1,2})?", re.IGNORECASE)


def is_blank(cell: object) -> bool:
    return str(cell).strip().lower() in _BLANK


def read_value(name: str, given: Any, kind: type, separator: str) -> object:
    """`separator` is the table's, which shows what a comma in a number may mean."""
    text = str(given).strip()
    if kind is str and isinstance(given, str | int | float):
        return text
    if kind is int and text.isdecimal() and len(text) < 30:
        return int(text)
    if kind is bool and (word := text.lower().removesuffix(".0")) in _TRUTH:
        return _TRUTH[word]
    text = text.replace("\u2212", "-")
    if kind in (int, float) and type(given) in (int, float):
        if kind is float or isinstance(given, int) or given.is_integer():
            return kind(given)
    elif kind is float and _NUMBER.fullmatch(text):
        return float(text.replace(",", "."))
    elif kind is int and (number := _integer(name, text, separator)) is not None:
        return number
    wanted = {int: "a whole number", float: "a number", bool: "true or false"}.get(kind, "text")
    raise ArgumentError(f"{name} is {given!r:.40}; write {wanted}")


def _integer(name: str, text: str, separator: str) -> int | None:
    """With its thousands marked, or with a fraction of zeros."""
    if (grouped := _GROUPED.fullmatch(text)) and len(text) < 30:
        digits, mark = text.replace(grouped[1], ""), grouped[1]
        could_be_fraction = mark == "." or (mark == "," != separator)
        if could_be_fraction and text.partition(mark)[2] == "000":
            raise ArgumentError(
                f"{name} is {text}, which may mean {digits[:-3]} or {digits}; write one of them"
            )
        return int(digits)
    if both := re.fullmatch(r"([1-9]\d{0,2}([,.\s])\d{3}(?:\2\d{3}){0,8})[.,]0+", text):
        return int(both[1].replace(both[2], ""))
    if not _NUMBER.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    if int(number.as_tuple().exponent) > 0:
        raise ArgumentError(f"{name} is {text}, which may be rounded; write all its digits")
    return int(number) if number == int(number) else None
