"""Keeps the context variables that one job or message sets from the next."""

from collections.abc import Awaitable, Generator
from contextvars import Context, ContextVar, copy_context
from types import coroutine
from typing import Any, TypeVar

from stowq._os.fork import imported

T = TypeVar("T")

_decimal_variables: list[ContextVar[Any]] = []


def private_copy(base: Context | None = None) -> Context:
    """A copy of `base`, or of the current context, in which no change reaches the original."""
    context = copy_context() if base is None else base.copy()
    if not context:
        return context
    if not _decimal_variables and (decimal := imported("decimal")):
        # The module's variable is private, but it is the only one that `getcontext` sets.
        (probe := Context()).run(decimal.getcontext)
        _decimal_variables[:] = probe
    for variable in _decimal_variables:
        if variable in context:  # Its value is changed in place, so that is copied too.
            context.run(variable.set, context[variable].copy())
    return context


def clean_context(since: Context | None = None) -> Context:
    """A context with the caller's decimal settings, and only the variables set `since` a copy.

    Libraries keep mutable state in variables, such as an error tracker's scope, which every
    copy of an inherited context would share.
    """
    context = Context()
    if since is not None:
        for variable, value in copy_context().items():
            if variable not in since or since[variable] is not value:
                context.run(variable.set, value)
    # The default settings are left out, which spares each copy the work. They are made on demand.
    decimal = imported("decimal")
    if decimal and repr(decimal.getcontext()) != repr(decimal.Context()):
        context.run(decimal.setcontext, decimal.getcontext().copy())
    return context


@coroutine
def await_in(context: Context, awaitable: Awaitable[T]) -> Generator[Any, Any, T]:
    """Await in `context`, within the caller's own task. A new task would cost turns of the loop."""

    async def awaiting() -> T:
        return await awaitable

    steps = awaiting()
    resume: Any = steps.send
    sent: Any = None
    while True:
        try:
            waiting_for = context.run(resume, sent)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            resume, sent = steps.send, (yield waiting_for)
        except BaseException as error:
            resume, sent = steps.throw, error
