"""Checks of what callers pass, the same for every kind of bus."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from types import UnionType
from typing import Any, Union, get_args, get_origin

from stowq._native import Item
from stowq._os.fork import load
from stowq._units import whole_number

TypeCheck = Callable[[object], None]

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
# A queue's limit. It holds in memory too, so that a program can move to a durable bus.
_MAX_KEY_BYTES = 4096


def positive(name: str, value: object) -> int:
    if isinstance(value, int) and value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return whole_number(name, value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, not {value!r}")
    return str(value)


def checked_name(kind: str, name: object) -> str:
    """The name of a topic or a group, which becomes a file name."""
    if not isinstance(name, str):
        raise TypeError(f"a {kind}'s name must be text, not {type(name).__name__}")
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name[:120]!r} cannot name a {kind}: use up to 100 ASCII letters, digits, '.', '_' "
            "and '-', starting with a letter or a digit"
        )
    return name


def checked_patterns(topics: object, topic_class: type[Any]) -> list[str]:
    """Topics' names, in which `*` may stand for any text and `?` for one character."""
    given = [topics] if isinstance(topics, (str, topic_class)) else topics
    if isinstance(given, bytes) or not isinstance(given, Iterable):
        raise TypeError(f"topics must be a name or a list of names, not {type(topics).__name__}")
    patterns = [each.name if isinstance(each, topic_class) else each for each in given]
    if not patterns:
        raise ValueError("a consumer needs at least one topic")
    for pattern in patterns:
        try:
            checked_name("topic", re.sub(r"[*?]", "x", pattern))
        except ValueError:
            raise ValueError(
                f"{pattern[:120]!r} is neither a topic's name nor a pattern, which is a name with "
                "'*' for any text or '?' for one character"
            ) from None
        except TypeError:
            raise TypeError(f"a topic's name must be text, not {type(pattern).__name__}") from None
    return list(dict.fromkeys(patterns))


def checked_partition(topic: str, count: int, index: object) -> int:
    if isinstance(index, bool) or not isinstance(index, int):
        raise TypeError(f"partition must be an integer, not {type(index).__name__}")
    if not 0 <= index < count:
        raise ValueError(f"topic {topic!r} has no partition {index}: they go from 0 to {count - 1}")
    return index


def checked_key(key: object, name: str = "key") -> str:
    if not isinstance(key, str):
        raise TypeError(f"{name} must be text, not {type(key).__name__}")
    try:
        size = len(key.encode())
    except UnicodeEncodeError:
        raise ValueError(f"{name} must be valid Unicode, not {key[:120]!r}") from None
    if size > _MAX_KEY_BYTES:
        raise ValueError(f"a {name} may take {_MAX_KEY_BYTES} bytes, not {size}")
    return key


def copied_headers(headers: object) -> dict[str, str]:
    if not isinstance(headers, Mapping) or not all(
        isinstance(name, str) and isinstance(value, str) for name, value in headers.items()
    ):
        raise TypeError("headers must map text to text")
    return dict(headers)


def check_handler(handler: Callable[..., object]) -> None:
    if not callable(handler):
        raise TypeError(f"a handler must be a function, not {type(handler).__name__}")
    for function in (handler, type(handler).__call__):
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"a handler cannot yield: calling {handler!r} would run none of it")


def is_async(handler: Callable[..., object]) -> bool:
    """Whether calling `handler` is known to give a coroutine."""
    return any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))


def type_name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)


def type_check(topic: str, kind: Any, *, encoded: bool) -> TypeCheck | None:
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
    msgspec = load("msgspec")
    try:
        msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        return str(error)
    return None


def check_item(item: Item[Any]) -> None:
    if item.key is not None:
        checked_key(item.key)
    if item.dedup_id is not None and not checked_key(item.dedup_id, "dedup_id"):
        raise ValueError("dedup_id must not be empty; None means no id")
    if item.delay is not None:
        raise ValueError("a topic takes no delay; a stowq.Queue does")
    if item.priority or item.tenant is not None or item.expires is not None:
        raise ValueError(
            "a topic takes no priority, tenant or expires, since each group gets all of a "
            "partition in order: use a stowq.Queue, or the topic's Retention for old events"
        )


def checked_batch(values: Iterable[Any], check: TypeCheck | None) -> tuple[list[Any], bool]:
    """`values` as a list, and whether any is an `Item`."""
    if isinstance(values, str | bytes | Mapping):
        raise TypeError(f"publish_many takes a list of values, not one {type(values).__name__}")
    batch = values if type(values) is list else list(values)
    has_items = Item in set(map(type, batch))
    for each in batch if has_items or check is not None else ():
        if is_item := isinstance(each, Item):
            check_item(each)
        if check is not None:
            check(each.value if is_item else each)
    return batch, has_items


def check_queue_options(options: Mapping[str, Any]) -> None:
    """For the keywords that `publish` does not have. Those of `enqueue` are told why."""
    if unknown := options.keys() - {"delay", "priority", "tenant", "expires"}:
        raise TypeError(f"publish() got an unexpected keyword argument {min(unknown)!r}")
    check_item(Item(None, **options))
