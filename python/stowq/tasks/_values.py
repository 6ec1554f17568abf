"""Arguments and results as bytes, and the check that they arrive as they were sent."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import PurePath
from typing import Any

import msgspec

from stowq._os.fork import load
from stowq._queue import lossless
from stowq._queue.codec import _from_plain, _is_model, _to_plain

_BINARY = (bytes, bytearray, memoryview)
_SCALARS = (type(None), int, float, str, *_BINARY)
_FIELDS = "$fields"


def _encode_other(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, str):  # such as a string that a template engine has marked safe
        return str.__str__(value)
    if _is_model(type(value)):
        return _to_plain(value)
    raise TypeError(
        f"a value of type {type(value).__name__} cannot be stored: use plain data, bytes, a "
        "dataclass, or an attrs, msgspec or pydantic model"
    )


def _decode_other(kind: Any, plain: Any) -> Any:
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return kind(plain)
    if _is_model(kind) and isinstance(plain, dict) and plain.keys() == {_FIELDS}:
        return kind.model_validate(plain[_FIELDS], strict=False, by_alias=False, by_name=True)
    return plain if kind is object else _from_plain(kind, plain)


encode: Callable[[Any], bytes] = msgspec.msgpack.Encoder(enc_hook=_encode_other).encode
"""Aware datetimes come back as such even where no type says so, but in UTC."""


def encode_with_offsets(value: Any) -> bytes:
    """Aware datetimes keep their offsets, but come back as text where no type says otherwise."""
    return encode(msgspec.to_builtins(value, builtin_types=_BINARY, enc_hook=_encode_other))


def encode_by_fields(value: Any) -> bytes:
    """For pydantic models whose own JSON does not bring them back: aliases, binary data, ..."""

    def inner(each: Any) -> Any:
        if not _is_model(type(each)):
            return load("pydantic_core").to_jsonable_python(each)
        return each.root if isinstance(each, load("pydantic.root_model").RootModel) else dict(each)

    def outer(each: Any) -> Any:
        if not _is_model(type(each)):
            return _encode_other(each)
        return {_FIELDS: msgspec.to_builtins(each, builtin_types=_BINARY, enc_hook=inner)}

    return encode(msgspec.to_builtins(value, builtin_types=_BINARY, enc_hook=outer))


def decoder(kind: Any) -> Callable[[bytes | msgspec.Raw], Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_decode_other).decode


def can_hold(kind: Any) -> bool:
    """Whether any value arrives as `kind`. Raises `TypeError` for a union that is ambiguous."""
    options = lossless.alternatives(lossless.type_info(kind))
    classes = [each.cls for each in options if isinstance(each, msgspec.inspect.CustomType)]
    decoder(kind)
    return all(
        _is_model(each) or issubclass(each, PurePath) or lossless.base_of(each) for each in classes
    )


def encode_exactly(sent: Any, decode: Callable[[bytes], Any], kind: Any) -> bytes:
    """Bytes that `decode` turns back into `sent`, or into its equal of the type `kind`."""
    try:
        return _first_faithful(sent, decode)
    except TypeError:  # Not `suppress`, which costs as much as encoding a small value.
        pass
    return _first_faithful(lossless.converted(sent, lossless.type_info(kind)), decode)


def encode_loosely(value: Any) -> bytes:
    """Bytes with all of the value's data, which may come back as plainer types."""
    with suppress(TypeError, ValueError):
        return encode(value)
    return encode(lossless.converted(value, lossless.ANY, any_array=True))


def _first_faithful(sent: Any, decode: Callable[[bytes], Any]) -> bytes:
    """The first encoding that brings `sent` back. Else it raises the plainest one's error."""
    errors: list[Exception] = []
    for encoding in (encode_with_offsets, encode, encode_by_fields):
        try:
            body = encoding(sent)
            received = decode(body)
        except (TypeError, ValueError, msgspec.ValidationError) as error:
            errors.append(error)
            continue
        if _equal(sent, received) or not (altered := alteration(sent, received)):
            return body
        errors.append(TypeError(f"{altered}; annotate it with its exact type, or convert it"))
    raise errors[1] if isinstance(errors[1], UnicodeError) else TypeError(errors[1])


def _equal(sent: Any, received: Any) -> bool:
    try:
        return bool(received == sent)
    except ValueError:  # an array compares item by item
        return False


def alteration(sent: Any, received: Any) -> str | None:
    """How `received` has lost something of `sent`, if it has.

    Plain data may become what an annotation asks for, and a tuple may become a list.
    """
    kind = type(sent)
    changed = f"a value of type {kind.__name__} would arrive with another value"
    if sent is None or received is None:
        return None if sent is received else changed
    if isinstance(sent, _SCALARS):
        return changed if isinstance(received, _SCALARS) and _differ(sent, received) else None
    if isinstance(sent, Mapping):
        if not isinstance(received, Mapping):
            return None
        if len(received) < len(sent):
            return f"the key {next(key for key in sent if key not in received)!r} would be lost"
        if len(received) > len(sent):
            return changed
        if sent.keys() == received.keys():
            return _first((sent[key], received[key]) for key in sent)
        return _first(zip(sent.items(), received.items(), strict=True))
    if isinstance(sent, list | tuple):
        if not isinstance(received, list | tuple):
            return None
        if len(sent) != len(received) and not hasattr(received, "_field_defaults"):
            return changed
        return _first(zip(sent, received, strict=False))
    if isinstance(sent, set | frozenset) and isinstance(received, set | frozenset):
        if len(sent) != len(received):
            return changed
        # Members that are left over cannot be paired, so only a change of type is told.
        pairs = zip(sent - received, received - sent, strict=True)
        return _first(pair for pair in pairs if type(pair[0]) is not type(pair[1]))
    if isinstance(sent, PurePath) and isinstance(received, PurePath):
        return alteration(str(sent), str(received))
    if kind is not type(received):
        if lossless.base_of(type(received)) is kind:  # such as a Timestamp for a datetime
            return alteration(sent, lossless.built_in(received))
        return f"a {kind.__name__} would arrive as a {type(received).__name__}"
    if names := lossless.field_names(kind):
        return _first((getattr(sent, name), getattr(received, name)) for name in names)
    if isinstance(sent, datetime) and sent.tzinfo and received.tzinfo:
        # A time in an hour that repeats equals none in another zone.
        return alteration(sent.timestamp(), received.timestamp())
    return changed if _differ(sent, received) else None


def _differ(sent: Any, received: Any) -> bool:
    both_nan = sent != sent and received != received
    return not both_nan and sent != received


def _first(pairs: Any) -> str | None:
    return next(filter(None, (alteration(*pair) for pair in pairs)), None)
