"""Values to bytes and back. msgspec is slow to import, so it is loaded at the first value."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, cast

from stowq._errors import DecodeError, StorageError
from stowq._os.fork import imported, load, no_fork

if TYPE_CHECKING:
    from typing_extensions import Buffer

RAW = "bytes"
TOMBSTONE = "stowq.tombstone"
"""The tag of a message which says that its key was deleted. Its value is None."""
_BUILT_IN = ("msgpack", "json")
_MAX_NAME_BYTES = 255
_LOSSLESS = "stowq._queue.lossless"


class Codec(Protocol):
    """A codec of your own. Its `name` is stored with each record that it encodes.

    `encode` returns `bytes` or any other buffer, such as a `bytearray` or a `memoryview`.
    """

    @property
    def name(self) -> str:
        """What records are tagged with, so that a reader knows their codec. Never change it."""

    def encode(self, value: Any, /) -> Buffer:
        """The body to store for `value`."""

    def decode(self, data: bytes, /) -> Any:
        """The value in a body that `encode` made."""


def _is_model(kind: object) -> bool:
    # Whoever has a pydantic model has imported pydantic.
    pydantic = imported("pydantic")
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def _to_plain(value: Any) -> Any:
    if _is_model(type(value)):
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    raise TypeError(
        f"a value of type {type(value).__name__} cannot be stored: use plain data, bytes, a "
        "dataclass, or an attrs, msgspec or pydantic model, or give a codec of your own"
    )


def _to_plain_or_built_in(value: Any) -> Any:
    plain = load(_LOSSLESS).built_in(value)
    return _to_plain(value) if plain is value else plain


def _from_plain(kind: Any, plain: Any) -> Any:
    if _is_model(kind):
        # Strict models take their dates and decimals from JSON only.
        return kind.model_validate_json(load("msgspec").json.encode(plain))
    if (value := load(_LOSSLESS).as_subclass(kind, plain)) is None:
        raise TypeError(f"values cannot be decoded as {kind!r}")
    return value


class Values:
    """A handle's codec and type. The extension keeps the functions that this hands out."""

    def __init__(self, codec: str | Codec = "msgpack", type: Any = Any) -> None:
        self.name = _checked_name(codec)
        self.typed = type is not Any and type is not object
        self._custom = None if isinstance(codec, str) else codec
        self._type = type if self.typed else Any
        self._encoder: Callable[[Any], bytes] | None = None
        self._decoders: dict[str, Callable[[bytes], Any]] = {}
        if self.typed and self._custom is None:
            self.decoder(self.name)  # refuses a type that msgspec cannot decode

    def encoder(self) -> Callable[[Any], bytes]:
        """The function that encodes, and checks, any value but `bytes`."""
        if self._encoder is None:
            with no_fork():
                self._encoder = self._make_encoder()
        return self._encoder

    def decoder(self, name: str) -> Callable[[bytes], Any]:
        """The function that decodes records tagged `name`."""
        if name not in self._decoders:
            with no_fork():  # msgspec imports more when it first meets a type.
                self._decoders[name] = self._make_decoder(name)
        return self._decoders[name]

    def check_bytes(self, value: bytes) -> None:
        """Refuse `bytes` unless the type allows them."""
        if self.typed:
            self._check(lambda: self._convert(value))

    def encode(self, value: Any) -> tuple[str, bytes]:
        """The tag and body for `value`, for back ends written in Python."""
        if isinstance(value, bytes):
            self.check_bytes(value)
            return RAW, value
        try:
            return self.name, self.encoder()(value)
        except (OverflowError, RecursionError) as error:
            raise ValueError(f"the value cannot be stored: {error}") from error

    def decode(self, name: str, body: bytes) -> Any:
        """The value in a record tagged `name`, for back ends written in Python."""
        if name == RAW:
            return body
        if name == TOMBSTONE:
            return None
        try:
            return self.decoder(name)(body)
        except StorageError:  # A decoder that cannot be imported for now says nothing of the value.
            raise
        except Exception as error:
            raise DecodeError(f"the value cannot be decoded: {error}") from error

    def _make_encoder(self) -> Callable[[Any], bytes]:
        encode: Callable[[Any], bytes]
        if self._custom is not None:
            encode = _returning_bytes(self._custom)
        else:
            # With a type, whatever needs converting takes the slower way below, which knows it.
            hook = _to_plain if self.typed else _to_plain_or_built_in
            encode = _format(self.name).Encoder(enc_hook=hook).encode
            if self.name == "json":
                encode = _refusing_nan(encode)
        if not self.typed:
            return encode
        decode = self.decoder(self.name)

        def encode_and_check(value: Any) -> bytes:
            # msgspec checks types only when it decodes.
            body = encode(value)
            self._check(lambda: decode(body))
            return body

        def encode_or_convert(value: Any) -> bytes:
            try:
                return encode_and_check(value)
            except (TypeError, ValueError):
                if (converted := self._converted(value)) is value:
                    raise
            return encode_and_check(converted)

        return encode_or_convert

    def _converted(self, value: Any) -> Any:
        lossless = load(_LOSSLESS)
        return lossless.converted(value, lossless.type_info(self._type))

    def _make_decoder(self, name: str) -> Callable[[bytes], Any]:
        if name in _BUILT_IN:
            decoder = _format(name).Decoder(self._type, dec_hook=_from_plain)
            return cast("Callable[[bytes], Any]", decoder.decode)
        custom = self._custom
        if custom is None or custom.name != name:
            raise LookupError(f"it was stored with the codec {name!r}; open with that codec=")
        if not self.typed:
            return custom.decode
        return lambda body: self._convert(custom.decode(body))

    def _convert(self, value: Any) -> Any:
        if type(value) is self._type:
            return value
        return load("msgspec").convert(value, self._type, dec_hook=_from_plain)

    def _check(self, attempt: Callable[[], object]) -> None:
        try:
            attempt()
        except load("msgspec").ValidationError as error:
            name = self._type.__name__ if isinstance(self._type, type) else self._type
            raise TypeError(f"the value is not a valid {name}: {error}") from None


def _returning_bytes(codec: Codec) -> Callable[[Any], bytes]:
    def encode(value: Any) -> bytes:
        body = codec.encode(value)
        if isinstance(body, bytes):
            return body
        try:
            return memoryview(body).tobytes()
        except TypeError:
            raise TypeError(
                f"what a codec encodes must be bytes or another buffer, not {type(body).__name__}"
            ) from None

    return encode


def _refusing_nan(encode: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    """msgspec writes NaN and the infinities as null, and they would come back as None."""

    def encode_exactly(value: Any) -> bytes:
        body = encode(value)
        if b"null" in body:
            plain = load("msgspec").to_builtins(
                value, enc_hook=_to_plain_or_built_in, str_keys=True
            )
            try:
                load("json").dumps(plain, allow_nan=False)
            except ValueError:
                raise ValueError("JSON has no NaN or infinity: use codec='msgpack'") from None
        return body

    return encode_exactly


def _format(name: str) -> Any:
    return getattr(load("msgspec"), name)


def _checked_name(codec: object) -> str:
    if isinstance(codec, str):
        if codec not in _BUILT_IN:
            raise ValueError(f"codec must be 'msgpack', 'json' or a codec object, not {codec!r}")
        return codec
    name = getattr(codec, "name", None)
    if not isinstance(name, str) or not hasattr(codec, "encode") or not hasattr(codec, "decode"):
        raise TypeError("a codec object needs a text `name`, and `encode` and `decode` methods")
    if name in (RAW, *_BUILT_IN) or not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        raise ValueError(f"a codec needs a name of its own, of 1 to 255 bytes, not {name!r}")
    return name
