"""A topic's type, and the check of each value against it."""

from __future__ import annotations

from collections.abc import Callable
from types import UnionType
from typing import TYPE_CHECKING, Any, NamedTuple, Union, get_args, get_origin

if TYPE_CHECKING:
    from stowq._queue.codec import Codec

Check = Callable[[object], None]


class Typing(NamedTuple):
    """What one process expects of a topic's values. It is not stored."""

    type: Any = Any
    codec: str | Codec = "msgpack"


def type_name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)


def checker(topic: str, kind: Any, *, encoded: bool) -> Check | None:
    """The function that refuses a value of another type, or None if nothing needs checking.

    A class asks for an instance on every bus. Shapes, such as `list[int]` or a `TypedDict`, are
    checked by the codec where values are `encoded`.
    """
    if kind is Any or kind is object:
        return None
    choices = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    classes = tuple(filter(_is_class, choices))
    shapes = [choice for choice in choices if choice not in classes]
    if shapes and encoded:
        return None
    if float in classes:
        classes += (int,)

    def check(value: object) -> None:
        if isinstance(value, classes):
            return
        faults = [_mismatch(value, shape) for shape in shapes]
        if None not in faults:
            reason = f": {faults[0]}" if faults else f", not {type(value).__name__}"
            raise TypeError(f"topic {topic!r} takes {type_name(kind)}{reason}")

    return check


def _is_class(kind: Any) -> bool:
    try:
        isinstance(None, kind)
    except TypeError:
        return False
    return True


def _mismatch(value: object, shape: Any) -> str | None:
    import msgspec

    try:
        msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        return str(error)
    return None
