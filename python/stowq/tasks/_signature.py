"""A task's signature as the codec of its jobs. A job's body maps parameters' names to values.

A decorator made with `functools.wraps` shows the signature of the function inside it, but may
supply some of those arguments, and may care which come by position. So the job of a decorated
function has a header that says which did, and is called exactly as `enqueue` was.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, get_type_hints

import msgspec

from stowq._backend.queue import Record
from stowq._errors import DecodeError
from stowq._os.fork import cached_property
from stowq.tasks import _values
from stowq.tasks._store.ids import POSITIONAL_HEADER

_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_PLAIN = (int, float, str, bytes)
# Starts the header of a call whose positional arguments are not for the first parameters.
_NOT_LEADING = "?"
_UNSTORABLE = (OverflowError, RecursionError, UnicodeError)

Call = tuple[tuple[Any, ...], dict[str, Any]]

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are evaluated when they are read, and may name what does not exist yet.
    _read_signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _read_signature = inspect.signature


def layers(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """`function`, and then each that it wraps, through decorators and partials."""
    seen: list[Any] = []
    layer: Any = function
    while layer is not None and not any(layer is each for each in seen):
        seen.append(layer)
        yield layer
        layer = getattr(layer, "__wrapped__", layer.func if isinstance(layer, partial) else None)


class Signature:
    """Annotations are read at first use, so that they may name what is defined further down."""

    def __init__(self, task: str, function: Callable[..., Any]) -> None:
        self._task = task
        self._function = function
        self._signature = self._outer = _read_signature(function)
        self._parameters = self._signature.parameters
        self._wrapper_names: list[str] = []
        """Arguments that a decorator may take for itself, which have no type."""
        kinds = {each.kind for each in self._parameters.values()}
        self._all_by_name = kinds <= set(_BY_NAME)
        self._all_by_either = kinds <= {Parameter.POSITIONAL_OR_KEYWORD}
        self._has_optional = not self._all_by_name or any(
            each.default is not Parameter.empty for each in self._parameters.values()
        )

    def check(self) -> None:
        """Raise `TypeError` now if the parameters' types cannot be stored."""
        self._decode_fields  # noqa: B018

    def check_takes_nothing(self) -> None:
        """Raise `TypeError` if a call with no arguments cannot work."""
        self._outer.bind()

    def encode_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[msgspec.Raw, dict[str, str]]:
        """A job's body, and the headers that go with it."""
        self.check()
        try:
            body, headers = self._encode_call(args, kwargs)
        except TypeError as error:
            raise TypeError(f"wrong arguments for the task {self._task}: {error}") from None
        except ValueError as error:
            raise ValueError(f"the arguments for {self._task} cannot be stored: {error}") from None
        return msgspec.Raw(body), headers

    def decode_call(self, job: Record[Any]) -> Call:
        try:
            arguments = self._decode(job.raw)
        except msgspec.DecodeError as error:
            raise DecodeError(f"the job's arguments do not fit {self._task}: {error}") from None
        return self._call_of(job, arguments)

    def encode_result(self, value: Any) -> bytes:
        """Unlike an argument, a result that only loses its type is stored: the work is done."""
        kind = self._result_type
        if _is_plain(value, kind):
            return _values.encode(value)
        try:
            return _values.encode_exactly(value, self._decode_result, kind)
        except TypeError:  # Not `suppress`, which costs as much as encoding a small result.
            pass
        return _values.encode_loosely(value)

    def decode_result(self, body: bytes | msgspec.Raw) -> Any:
        return self._decode_result(body)

    def _encode_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[bytes, dict[str, str]]:
        types = self._types
        fills_parameters = self._all_by_either and not kwargs and len(args) == len(types)
        if fills_parameters and all(map(_is_plain, args, types.values())):
            with suppress(*_UNSTORABLE):  # The long way says which argument it is.
                return _values.encode(dict(zip(types, args, strict=True))), {}
        return self._encode(self._signature.bind(*args, **kwargs).arguments), {}

    def _encode(self, arguments: dict[str, Any]) -> bytes:
        try:
            return _values.encode_exactly(arguments, self._decode, self._struct)
        except (TypeError, ValueError, *_UNSTORABLE) as error:
            name, cause = self._culprit(arguments) or (None, error)
        kind = TypeError if isinstance(cause, TypeError) else ValueError
        raise kind(cause if name is None else f"argument {name!r}: {cause}")

    def _culprit(self, arguments: dict[str, Any]) -> tuple[str, Exception] | None:
        """The first argument that cannot be stored by itself, and why."""
        for name, value in arguments.items():
            struct = msgspec.defstruct("Arguments", [(name, self._types[name])])
            decode = partial(_decode_as_dict, _values.decoder(struct))
            try:
                _values.encode_exactly({name: value}, decode, struct)
            except (TypeError, ValueError, *_UNSTORABLE) as error:
                return name, error
        return None

    def _decode(self, body: bytes) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self._decode_fields(body))
        if not self._has_optional:
            return fields
        return {name: value for name, value in fields.items() if value is not msgspec.UNSET}

    def _call_of(self, job: Record[Any], arguments: dict[str, Any]) -> Call:
        if self._all_by_name:
            return (), arguments
        bound = self._signature.bind_partial()
        bound.arguments.update(arguments)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    @cached_property
    def _decode_fields(self) -> Callable[[bytes], Any]:
        try:
            return _values.decoder(self._struct)
        except (NameError, TypeError) as error:
            raise TypeError(
                f"the parameters of the task {self._task} cannot be stored: {error}"
            ) from None

    @cached_property
    def _struct(self) -> Any:
        # What is optional is left out of the job, so that the function's own default applies.
        fields: list[Any] = [
            (name, kind) if self._is_required(name) else (name, kind, msgspec.UNSET)
            for name, kind in self._types.items()
        ]
        # An unknown field comes from a newer producer, and dropping it would be a wrong call.
        return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)

    def _is_required(self, name: str) -> bool:
        parameter = self._parameters[name]
        return parameter.default is Parameter.empty and parameter.kind not in _STARRED

    @cached_property
    def _types(self) -> dict[str, Any]:
        types: dict[str, Any] = dict.fromkeys(self._wrapper_names, Any)
        for name, parameter in _read_signature(self._function).parameters.items():
            kind = self._parameter_type(parameter.annotation)
            if parameter.kind is Parameter.VAR_POSITIONAL:
                kind = tuple[kind, ...]  # type: ignore[valid-type]
            elif parameter.kind is Parameter.VAR_KEYWORD:
                kind = dict[str, kind]  # type: ignore[valid-type]
            types[name] = kind
        return types

    def _parameter_type(self, annotation: Any) -> Any:
        return self._resolved(annotation)

    @cached_property
    def _result_type(self) -> Any:
        with suppress(NameError, TypeError):
            kind = self._resolved(_read_signature(self._function).return_annotation)
            _values.decoder(kind)
            return Any if kind is type(None) else kind
        return Any

    @cached_property
    def _decode_result(self) -> Callable[[bytes | msgspec.Raw], Any]:
        return _values.decoder(self._result_type)

    def _resolved(self, annotation: Any) -> Any:
        if annotation is Parameter.empty:
            return Any
        *_, inner = layers(self._function)
        module = sys.modules.get(getattr(inner, "__module__", ""))
        namespace = getattr(inner, "__globals__", vars(module) if module else {})
        holder: Any = SimpleNamespace(__annotations__={"value": annotation})
        try:
            return get_type_hints(holder, namespace, include_extras=True)["value"]
        except NameError as error:
            raise TypeError(
                f"{error}; a task's types must exist at run time, at the top level of its module"
            ) from None


class DecoratedSignature(Signature):
    """Any parameter may be left out, since a decorator may supply it."""

    def __init__(self, task: str, function: Callable[..., Any]) -> None:
        super().__init__(task, function)
        self._has_optional = True
        self._starred = {p.kind: p.name for p in self._parameters.values() if p.kind in _STARRED}
        self._positional = [p.name for p in self._parameters.values() if p.kind in _BY_POSITION]
        self._keywords = {p.name for p in self._parameters.values() if p.kind in _BY_NAME}
        self._outer = _own_signature(function)
        self._own_positional: list[str] = []
        """The positional parameters of the outermost wrapper that names any."""
        for wrapper in layers(function):
            if not hasattr(wrapper, "__wrapped__"):
                continue
            own = _own_signature(wrapper).parameters.values()
            if not self._own_positional:
                self._own_positional = [each.name for each in own if each.kind in _BY_POSITION]
            # A wrapper may also take a keyword out of `**kwargs`, by a name in its code.
            constants = getattr(getattr(wrapper, "__code__", None), "co_consts", ())
            named = set(filter(_may_be_keyword, constants))
            named |= {each.name for each in own if each.kind in _BY_NAME}
            self._keywords |= named - self._parameters.keys()
        self._wrapper_names = [*self._own_positional, *self._keywords]

    def _call_of(self, job: Record[Any], arguments: dict[str, Any]) -> Call:
        if (header := job.headers.get(POSITIONAL_HEADER)) is None:
            return self._by_name(job, arguments)
        names = header.removeprefix(_NOT_LEADING).split(",") if header else []
        # If the parameters have changed places since, positions would swap the arguments.
        were_moved = not header.startswith(_NOT_LEADING) and not self._are_leading(names)
        if were_moved or not arguments.keys() >= set(names):
            return self._by_name(job, arguments)
        args = [arguments.pop(name) for name in names]
        args += arguments.pop(self._starred.get(Parameter.VAR_POSITIONAL, ""), ())
        more = arguments.pop(self._starred.get(Parameter.VAR_KEYWORD, ""), {})
        return tuple(args), arguments | more

    def decode_result(self, body: bytes | msgspec.Raw) -> Any:
        # A decorator may return something else than the function inside it.
        with suppress(msgspec.ValidationError):
            return self._decode_result(body)
        return _values.decoder(Any)(body)

    def _by_name(self, job: Record[Any], arguments: dict[str, Any]) -> Call:
        inner = {name: value for name, value in arguments.items() if name in self._parameters}
        args, kwargs = super()._call_of(job, inner)
        return args, kwargs | {name: arguments[name] for name in arguments if name not in inner}

    def _are_leading(self, names: list[str]) -> bool:
        return names == self._positional[: len(names)]

    def _encode_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[bytes, dict[str, str]]:
        self._outer.bind(*args, **kwargs)
        keywords = {name: value for name, value in kwargs.items() if name in self._keywords}
        if others := {name: value for name, value in kwargs.items() if name not in keywords}:
            if Parameter.VAR_KEYWORD not in self._starred:
                raise TypeError(
                    f"got an unexpected keyword argument {next(iter(others))!r}; if a decorator "
                    "takes it, name it among the wrapper's parameters"
                )
            keywords[self._starred[Parameter.VAR_KEYWORD]] = others
        # Nothing tells which parameters a decorator supplies, and so which types the positional
        # arguments have. The best guess is the one under which they arrive as they were sent.
        fitting, errors = [], []
        for names in self._namings(len(args), kwargs):
            arguments = dict(zip(names, args, strict=False)) | keywords
            if surplus := args[len(names) :]:
                arguments[self._starred[Parameter.VAR_POSITIONAL]] = surplus
            try:
                body = self._encode(arguments)
            except TypeError as error:
                errors.append(error)
                continue
            mark = "" if self._are_leading(names) else _NOT_LEADING
            fitting.append((body, {POSITIONAL_HEADER: mark + ",".join(names)}))
            if self._is_whole(names, args, kwargs) or self._arrives_unconverted(arguments, body):
                return fitting[-1]
        if fitting:
            return fitting[0]
        raise errors[0] if errors else TypeError("too many positional arguments")

    def _namings(self, count: int, kwargs: dict[str, Any]) -> Iterator[list[str]]:
        """The parameters that `count` positional arguments may be meant for, likeliest first."""
        taken = kwargs.keys() & self._keywords
        takes_any = Parameter.VAR_POSITIONAL in self._starred
        for head in dict.fromkeys([(), tuple(self._own_positional[:count])]):
            rest = [name for name in self._positional if name not in taken and name not in head]
            needed = count - len(head)
            for supplied in range(len(rest) + 1 if needed else 1):
                if takes_any or supplied + needed <= len(rest):
                    yield [*head, *rest[supplied : supplied + needed]]

    def _is_whole(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the function inside takes the call as it is, with these names."""
        with suppress(TypeError):
            self._signature.bind(*args, **kwargs)
            return self._are_leading(names)
        return False

    def _arrives_unconverted(self, arguments: dict[str, Any], body: bytes) -> bool:
        return all(repr(arguments[name]) == repr(each) for name, each in self._decode(body).items())

    def _is_required(self, name: str) -> bool:
        return False

    def _parameter_type(self, annotation: Any) -> Any:
        """A type that no job can hold, such as a connection's, is the decorator's to supply."""
        with suppress(NameError, TypeError):
            if _values.can_hold(kind := self._resolved(annotation)):
                return kind
        return Any


def signature_of(task: str, function: Callable[..., Any]) -> Signature:
    is_decorated = any(hasattr(layer, "__wrapped__") for layer in layers(function))
    return (DecoratedSignature if is_decorated else Signature)(task, function)


def _is_plain(value: Any, kind: Any) -> bool:
    """Whether `value` is sure to arrive as it is."""
    return type(value) in _PLAIN and (kind is Any or kind is type(value))


def _may_be_keyword(constant: object) -> bool:
    """Not a name such as "__dict__", which the struct of the arguments cannot have as a field."""
    return isinstance(constant, str) and constant.isidentifier() and not constant.startswith("__")


def _own_signature(wrapper: Callable[..., Any]) -> inspect.Signature:
    """What the wrapper itself takes. One that is written in C may not say."""
    with suppress(TypeError, ValueError):
        return _read_signature(wrapper, follow_wrapped=False)
    return inspect.signature(lambda *args, **kwargs: None)


def _decode_as_dict(decode: Callable[[bytes], Any], body: bytes) -> dict[str, Any]:
    return msgspec.structs.asdict(decode(body))
