"""Filters for stored text and for figures. Django escapes what they return."""

from collections.abc import Mapping
from datetime import datetime
from math import inf
from typing import Any

from django import template
from django.utils import timezone

from stowq._admin.text import LAYOUT, duration_text, shortened, visible
from stowq.tasks._store.reports import DURATION_BOUNDS

_LONGEST_LINE, _LONGEST_BLOCK = 200, 50_000

register = template.Library()


@register.filter
def line(value: object) -> str:
    """For a cell, with nothing that could act on the display."""
    return "-" if value is None else visible(shortened(str(value), _LONGEST_LINE))


@register.filter
def lines(value: object) -> str:
    """For a `pre`."""
    return visible(shortened(str(value), _LONGEST_BLOCK), keep=LAYOUT)


@register.filter
def call(arguments: Mapping[str, Any] | str | None) -> str:
    """A job's arguments as they were typed. A Django task's are stored as `args` and `kwargs`."""
    if not isinstance(arguments, Mapping):
        return arguments or ""
    args, named = [], arguments
    if {name: type(value) for name, value in named.items()} == {"args": list, "kwargs": dict}:
        args, named = named["args"], named["kwargs"]
    return ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in named.items())])


@register.filter
def moment(time: datetime | None) -> str:
    """In the current time zone, which Django's own filters use only with `USE_TZ`."""
    return "-" if time is None else f"{timezone.localtime(time):%Y-%m-%d %H:%M:%S}"


@register.filter
def seconds(amount: float | None) -> str:
    if amount == inf:
        return f"over {duration_text(DURATION_BOUNDS[-2])}"
    if amount is None or amount >= 60:
        return duration_text(amount)
    return f"{amount:.3g}s" if amount >= 0.9995 else f"{amount * 1000:.3g}ms"
