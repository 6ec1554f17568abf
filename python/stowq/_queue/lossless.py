"""Converts values that msgspec refuses, such as numpy's and pandas', where nothing is lost.

Neither library is imported here: whoever has one of their values has done that.
"""

from __future__ import annotations

import copy
import dataclasses
from array import array
from collections import deque
from collections.abc import Callable, Mapping, MappingView
from collections.abc import Set as AbstractSet
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from numbers import Rational
from typing import Any

import msgspec
from msgspec import inspect as types

from stowq._os.fork import imported

ANY = types.AnyType()

# In the order of the search: a datetime is also a date.
_BUILT_IN = (bool, int, float, str, bytes, datetime, date, time, timedelta, Decimal)
_SEQUENCES = (deque, range, array, MappingView, AbstractSet)
_NAMED_FIELDS = (types.DataclassType, types.StructType, types.TypedDictType, types.NamedTupleType)
_ITEM_HOLDERS = (types.CollectionType, types.TupleType, types.NamedTupleType)
_NUMBERS: dict[type, type | None] = {
    types.IntType: int,
    types.FloatType: float,
    types.DecimalType: Decimal,
}
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo")
_PARTS: dict[type, tuple[str, ...]] = {
    datetime: ("year", "month", "day", *_CLOCK, "fold"),
    date: ("year", "month", "day"),
    time: (*_CLOCK, "fold"),
    timedelta: ("days", "seconds", "microseconds"),
}


def type_info(kind: Any) -> types.Type:
    with suppress(TypeError):  # an annotation need not be hashable
        return _cached_type_info(kind)
    return types.type_info(kind)


_cached_type_info = lru_cache(256)(types.type_info)


def converted(value: Any, kind: types.Type, *, any_array: bool = False) -> Any:
    """`value`, or a copy of it, with each part as the built-in type that `kind` asks for there.

    A part that has no such form is left as it is, and one that would lose something raises
    `TypeError`. An array becomes a list where `kind` says so, and with `any_array` anywhere.
    """

    def convert(value: Any, kind: types.Type) -> Any:
        options = alternatives(kind)
        value = _as_number(built_in(value), options)
        if value is None or type(value) in _BUILT_IN or isinstance(value, Enum):
            return value
        if isinstance(value, Mapping):
            return convert_mapping(value, options)
        if names := field_names(type(value)):
            return convert_object(value, names, options)
        if isinstance(value, list | tuple | set | frozenset):
            return convert_items(value, options)
        if any_array or any(isinstance(each, _ITEM_HOLDERS) for each in options):
            items = _items(value)
            return value if items is None else convert_items(items, options)
        return value

    def convert_mapping(value: Mapping[Any, Any], options: list[types.Type]) -> Any:
        plain = next((each for each in options if isinstance(each, types.DictType)), None)
        keys, values = (plain.key_type, plain.value_type) if plain else (ANY, ANY)
        fields = _field_types(options, dict)
        if not (plain or fields or isinstance(value, dict)):
            return value
        return {convert(k, keys): convert(v, fields.get(k, values)) for k, v in value.items()}

    def convert_object(value: Any, names: list[str], options: list[types.Type]) -> Any:
        fields, old = _field_types(options, type(value)), {n: getattr(value, n) for n in names}
        new = {name: convert(old[name], fields.get(name, ANY)) for name in names}
        # A copy, since a constructor may do more than store its arguments.
        result = copy.copy(value)
        is_struct = isinstance(value, msgspec.Struct)
        for name in names:
            if new[name] is not old[name]:
                setter: Any = msgspec.structs.force_setattr if is_struct else object.__setattr__
                setter(result, name, new[name])
        return result

    def convert_items(value: Any, options: list[types.Type]) -> Any:
        holder = next((each for each in options if isinstance(each, _ITEM_HOLDERS)), None)
        rest = holder.item_type if isinstance(holder, types.CollectionType) else ANY
        first = dict(enumerate(getattr(holder, "item_types", ())))
        if isinstance(holder, types.NamedTupleType):
            first = dict(enumerate(field.type for field in holder.fields))
        items = [convert(item, first.get(index, rest)) for index, item in enumerate(value)]
        if hasattr(value, "_make"):
            return value._make(items)
        return next(each for each in (list, tuple, set, frozenset) if isinstance(value, each))(
            items
        )

    return convert(value, kind)


def built_in(value: Any) -> Any:
    """The equal built-in value for a numpy scalar or a subclass's instance, or else `value`."""
    if type(value) in _BUILT_IN or isinstance(value, Enum):
        return value
    numpy = imported("numpy")
    if numpy and type(value) is numpy.ndarray and value.ndim == 0:
        value = value[()]
    is_numpy = numpy is not None and isinstance(value, numpy.generic)
    base = next((each for each in _BUILT_IN if isinstance(value, each)), None)
    if not is_numpy and base is None:
        return value
    with suppress(TypeError, ValueError, OverflowError):
        plain = _from_numpy(value) if is_numpy else _rebuilt(base, value)
        has_more = any(not name.startswith("_") for name in getattr(value, "__dict__", ()))
        is_nan = isinstance(plain, float | Decimal) and plain != plain
        # numpy compares times rightly only with its own.
        is_same = is_nan or value == (type(value)(plain) if is_numpy else plain)
        if type(plain) in _BUILT_IN and is_same and not has_more:
            return plain
    raise TypeError(
        f"a value of type {type(value).__name__} cannot be stored without loss: round or convert "
        f"{value!r:.100} first"
    )


def as_subclass(kind: Any, plain: Any) -> Any:
    """The inverse of `built_in`, for an annotation such as `np.int64`. None for any other kind."""
    if not isinstance(kind, type) or (base := base_of(kind)) is None:
        return None
    value: Any = msgspec.convert(plain, base)
    with suppress(OverflowError):
        if built_in(result := _rebuilt(kind, value)) == value or value != value:
            return result
    raise TypeError(f"{kind.__name__} cannot hold {value!r:.100}")


def base_of(kind: type) -> type | None:
    """The built-in type as which instances of `kind` are stored."""
    bases: dict[Any, type] = {each: each for each in _BUILT_IN}
    if numpy := imported("numpy"):
        bases = {
            numpy.datetime64: datetime,
            numpy.timedelta64: timedelta,
            numpy.bool_: bool,
            numpy.integer: int,
            numpy.floating: float,
        } | bases
    return next((base for each, base in bases.items() if issubclass(kind, each)), None)


def field_names(kind: Any) -> list[str]:
    """Those of a dataclass, or of an attrs, msgspec or pydantic model."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if (pydantic := imported("pydantic")) and issubclass(kind, pydantic.BaseModel):
        return list(kind.model_fields)
    attributes = [field.name for field in getattr(kind, "__attrs_attrs__", ())]
    return attributes or list(getattr(kind, "__struct_fields__", ()))


def _rebuilt(kind: Any, value: Any) -> Any:
    for base, parts in _PARTS.items():
        if issubclass(kind, base):
            return kind(**{part: getattr(value, part) for part in parts})
    return str.__str__(value) if kind is str else kind(value)


def _from_numpy(value: Any) -> Any:
    unit = value.dtype.kind
    if unit in "mM":
        # In nanoseconds `item` is a bare number, and so it is beyond Python's years.
        plain = value.item()
        if isinstance(plain, int):
            plain = value.astype(f"{unit}8[us]").item()
        return None if isinstance(plain, int) else plain
    return float(value) if unit == "f" else value.item()


def _as_number(value: Any, options: list[types.Type]) -> Any:
    """A number as an int or a float, if only that is asked for and it is the same number."""
    if isinstance(value, bool | Enum) or not isinstance(value, float | Decimal | Rational):
        return value
    asked = [_NUMBERS[type(each)] for each in options if type(each) in _NUMBERS]
    asked += [base_of(each.cls) for each in options if isinstance(each, types.CustomType)]
    if type(value) not in asked:
        kinds: tuple[Callable[[Any], Any], ...] = (int, float)
        for kind in kinds:
            with suppress(ArithmeticError, ValueError):
                if kind in asked and kind(value) == value:
                    return kind(value)
    return value


def _items(value: Any) -> list[Any] | None:
    numpy, pandas = imported("numpy"), imported("pandas")
    if numpy and isinstance(value, numpy.ndarray):
        # `tolist` is quick, but turns times into bare numbers.
        return list(value if value.dtype.kind in "mM" else value.tolist())
    if pandas and isinstance(value, pandas.Series):
        # Any other index is data, which a list has no place for.
        return list(value) if value.index.equals(pandas.RangeIndex(len(value))) else None
    is_index = pandas is not None and isinstance(value, pandas.Index)
    return list(value) if is_index or isinstance(value, _SEQUENCES) else None


def alternatives(kind: types.Type) -> list[types.Type]:
    """The members of a union, or else the type itself."""
    if isinstance(kind, types.Metadata):
        return alternatives(kind.type)
    if isinstance(kind, types.UnionType):
        return [option for each in kind.types for option in alternatives(each)]
    return [kind]


def _field_types(options: list[types.Type], kind: type) -> dict[str, types.Type]:
    for each in options:
        if isinstance(each, _NAMED_FIELDS) and (kind is dict or issubclass(kind, _origin(each))):
            return {field.name: field.type for field in each.fields}
    return {}


def _origin(kind: Any) -> type:
    if isinstance(kind, types.TypedDictType):
        return dict
    origin: type = getattr(kind.cls, "__origin__", kind.cls)
    return origin
