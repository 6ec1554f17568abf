"""A relay's filter, which picks messages by their headers and by the fields of a JSON body.

A filter is data, and is never compiled to a regular expression: a pattern reads its text once.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

Path: TypeAlias = tuple[str, ...]

MAX_VALUES = 200
MAX_FIELDS = 50
MAX_DEPTH = 10
MAX_TEXT = 256
MAX_STARS = 8
# Parsed JSON can take thirty times its size. Of more than this, only the named fields are parsed.
_PARSED_BYTES = 2**20
# Arrays multiply the work, so each message has a budget of values to look at and to compare.
_MAX_STEPS = 200_000
_STAR = re.compile(r"(?<!\\)\*")
_UNWRITABLE = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')
_LARGE_ARRAY = object()


class Undecidable(Exception):
    """The message may or may not match. The text says why."""


class _Choice:
    """The values of which a field must have one."""

    def __init__(self, place: str, given: object) -> None:
        values = given if isinstance(given, list) else [given]
        if not values:
            raise ValueError(f"{place}: an empty list would match nothing")
        self.size = len(values)
        self._takes_any = "*" in values
        self._patterns: list[list[str]] = []
        self._others: set[tuple[bool, object]] = set()
        for value in values:
            if isinstance(value, dict | list):
                raise ValueError(f"{place}: a list holds text, numbers, true, false or null")
            if isinstance(value, float) and not math.isfinite(value):
                raise ValueError(f"{place}: a number must be finite")
            if not isinstance(value, str):
                self._others.add((isinstance(value, bool), value))  # Python's True equals 1.
                continue
            value.encode()  # Half a surrogate pair could not be stored.
            parts = [part.replace("\\*", "*") for part in _STAR.split(value)]
            if len(value) > MAX_TEXT or len(parts) > MAX_STARS + 1:
                raise ValueError(f"{place}: at most {MAX_TEXT} characters, and {MAX_STARS} of *")
            self._patterns.append(parts)

    def has(self, value: object) -> bool:
        if self._takes_any and value is not None:
            return True
        if isinstance(value, str):
            return any(_fits(parts, value) for parts in self._patterns)
        return not isinstance(value, dict) and (isinstance(value, bool), value) in self._others


def _fits(parts: Sequence[str], text: str) -> bool:
    """Whether `text` is `parts` with anything between them."""
    if len(parts) == 1:
        return text == parts[0]
    at, end = len(parts[0]), len(text) - len(parts[-1])
    if at > end or not (text.startswith(parts[0]) and text.endswith(parts[-1])):
        return False
    for part in parts[1:-1]:
        if (at := text.find(part, at, end)) < 0:
            return False
        at += len(part)
    return True


def _conditions(fields: Mapping[str, object], above: Path = ()) -> Iterator[tuple[Path, _Choice]]:
    for name, given in fields.items():
        path = (*above, name)
        place = ".".join(("body", *path))
        if len(name) > MAX_TEXT or _UNWRITABLE.search(name):
            raise ValueError(
                f"body: a field's name is up to {MAX_TEXT} characters, with no quote, backslash "
                "or control character"
            )
        if place.count(".") > MAX_DEPTH:
            raise ValueError(f"body: a field is at most {MAX_DEPTH} levels deep")
        if given == {}:
            raise ValueError(f'{place}: an empty object says nothing; "*" asks for any value')
        if isinstance(given, dict):
            yield from _conditions(given, path)
        else:
            yield path, _Choice(place, given)


class Filter:
    """Raises `ValueError` for a filter that is wrong or past a limit."""

    def __init__(self, headers: Mapping[str, object], body: Mapping[str, object]) -> None:
        self._headers = [
            (name.lower(), _Choice(f"headers.{name}", given)) for name, given in headers.items()
        ]
        self._fields = list(_conditions(body))
        choices = [choice for _, choice in (*self._headers, *self._fields)]
        if len(choices) > MAX_FIELDS or sum(each.size for each in choices) > MAX_VALUES:
            raise ValueError(f"at most {MAX_FIELDS} headers and fields, with {MAX_VALUES} values")
        written = {name for path, _ in self._fields for name in path}
        self._names = sorted(written.union(*(name.split(".") for name in written)))
        slots = {f"field{index}": name for index, name in enumerate(self._names)}
        fields = [(slot, msgspec.Raw, msgspec.Raw()) for slot in slots]
        self._named_fields = msgspec.json.Decoder(msgspec.defstruct("Named", fields, rename=slots))

    def matches(self, headers: Mapping[str, str], body: bytes) -> bool:
        """`headers` has its names in lower case. Raises `Undecidable`."""
        if not all(name in headers and choice.has(headers[name]) for name, choice in self._headers):
            return False
        if not self._fields:
            return True
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise Undecidable("the body has a Content-Encoding")
        try:
            search, document = _Search(), self._parsed(memoryview(body), MAX_DEPTH)
            return all(search.finds(document, path, choice) for path, choice in self._fields)
        except RecursionError:
            raise Undecidable("the body is nested too deeply") from None
        except msgspec.DecodeError:  # It refuses some of what senders write, such as NaN.
            raise Undecidable("the body is over 1 MiB, and is not strict JSON") from None
        except (json.JSONDecodeError, UnicodeDecodeError):  # It is not JSON, and so has no fields.
            return False
        except ValueError:
            raise Undecidable("a number in the body has too many digits") from None

    def _parsed(self, text: memoryview, levels: int) -> object:
        if len(text) <= _PARSED_BYTES:
            return json.loads(bytes(text))
        first = re.match(rb"(?:\xef\xbb\xbf)?\s*+(.?)", text)
        assert first is not None
        text = text[first.start(1) :]
        if first[1] == b"[":
            return _LARGE_ARRAY
        if first[1] != b"{":
            return json.loads(bytes(text))
        if not levels:
            return {}
        values = msgspec.structs.astuple(self._named_fields.decode(text))
        named = zip(self._names, values, strict=True)
        return {name: self._parsed(memoryview(raw), levels - 1) for name, raw in named if len(raw)}


class _Search:
    """The look at one message's fields, within its budget."""

    def __init__(self) -> None:
        self._steps = 0

    def finds(self, value: Any, path: Path, choice: _Choice) -> bool:
        """An array matches if any of its elements does, on the way or at the end."""
        self._steps += 1 if path else choice.size
        if value is _LARGE_ARRAY or self._steps > _MAX_STEPS:
            raise Undecidable("an array in the body is too large to search")
        if isinstance(value, list):
            return any(self.finds(each, path, choice) for each in value)
        if not path:
            return choice.has(value)
        if not isinstance(value, dict):
            return False
        name, rest = path[0], path[1:]
        if name in value:
            return self.finds(value[name], rest, choice)
        return "." in name and self.finds(value, (*name.split("."), *rest), choice)
