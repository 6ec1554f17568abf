"""Values that are not of the annotated type, but convert to it with no loss."""

from collections import deque  # noqa: F401
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction  # noqa: F401
from types import MappingProxyType  # noqa: F401
from typing import Annotated, Any, NamedTuple, TypedDict  # noqa: F401

import attrs
import msgspec
import pydantic
import pytest

import stowq
from rig import needs


@dataclass(frozen=True)
class Reading:
    count: int
    values: list[float]


@attrs.frozen
class Sensor:
    number: int


class Batch(msgspec.Struct, frozen=True):
    size: int


class Pair(NamedTuple):
    count: int
    mean: float


class Totals(TypedDict):
    count: int


class Note(pydantic.BaseModel):
    extra: Any


class Money(Decimal):
    def __init__(self, amount):
        self.currency = "EUR"


def evaluated(text):
    """The cases are text, so that without numpy and pandas only these tests are skipped."""
    return eval(text, globals() | {"np": needs.module("numpy"), "pd": needs.module("pandas")})


NOON = datetime(2030, 1, 2, 12)
TAKEN = [
    ("int", "np.int64(7)", 7),
    ("int", "np.uint8(7)", 7),
    ("int", "np.array(7)", 7),
    ("int", "np.float64(7)", 7),
    ("int", "7.0", 7),
    ("int", "Decimal(7)", 7),
    ("int | None", "np.int32(7)", 7),
    ("int | float", "np.float64(7)", 7.0),
    ("Annotated[int, msgspec.Meta(gt=0)]", "np.float32(7)", 7),
    ("float", "np.mean([1, 2])", 1.5),
    ("float", "np.float32(0.5)", 0.5),
    ("float", "np.float64('nan')", float("nan")),
    ("float", "np.int64(7)", 7.0),
    ("float", "Fraction(1, 2)", 0.5),
    ("bool", "np.int64(1) > 0", True),
    ("str", "np.str_('a')", "a"),
    ("datetime", "pd.Timestamp(NOON)", NOON),
    ("datetime", "pd.Timestamp(NOON, tz='UTC')", NOON.replace(tzinfo=UTC)),
    ("datetime", "np.datetime64(NOON, 'ns')", NOON),
    ("date", "np.datetime64('2030-01-02')", date(2030, 1, 2)),
    ("timedelta", "pd.Timedelta(seconds=-90)", timedelta(seconds=-90)),
    ("timedelta", "np.timedelta64(90, 's')", timedelta(seconds=90)),
    ("list[int]", "[np.int64(1), 2.0]", [1, 2]),
    ("list[list[float]]", "np.eye(2)", [[1.0, 0.0], [0.0, 1.0]]),
    ("list[int]", "pd.Series([1, 2])", [1, 2]),
    ("list[datetime]", "pd.date_range(NOON, periods=1)", [NOON]),
    ("list[int]", "deque(range(2))", [0, 1]),
    ("set[int]", "{np.int64(1)}", {1}),
    ("tuple[int, float]", "np.array([1.0, 2.0])", (1, 2.0)),
    ("dict[int, float]", "{np.int64(1): np.float64(2)}", {1: 2.0}),
    ("dict[str, int]", "MappingProxyType({'a': 1})", {"a": 1}),
    ("Reading", "Reading(np.float64(1), np.ones(1))", Reading(1, [1.0])),
    ("Reading", "{'count': 1.0, 'values': np.ones(1)}", Reading(1, [1.0])),
    ("list[Sensor]", "[Sensor(np.int64(1))]", [Sensor(1)]),
    ("Batch", "Batch(np.int64(1))", Batch(1)),
    ("Pair", "Pair(np.float64(1), np.float64(1))", Pair(1, 1.0)),
    ("Totals", "{'count': np.float64(1)}", {"count": 1}),
    ("Note", "Note(extra=np.int64(1))", Note(extra=1)),
    ("Any", "{'a': [np.int64(1), np.float64(2)]}", {"a": [1, 2.0]}),
]
REFUSED = [
    ("int", "np.float64(1.5)"),
    ("int", "np.float64('inf')"),
    ("float", "Fraction(1, 3)"),
    ("float", "Decimal('0.1')"),
    ("datetime", "pd.Timestamp('2030-01-02 12:00:00.000000001')"),
    ("datetime", "np.datetime64('2030-01-02T12:00:00.000000001')"),
    ("datetime | None", "pd.NaT"),
    ("datetime | None", "np.datetime64('NaT', 's')"),
    ("timedelta", "pd.Timedelta(1)"),
    ("date", "pd.Timestamp(NOON)"),
    ("Decimal", "Money(1)"),
    ("list[int]", "np.array([1.5])"),
    ("list[int]", "pd.Series({'a': 1})"),
    ("np.int8", "300"),
    ("np.float32", "0.1"),
    ("Any", "np.ones(2)"),
    ("Any", "object()"),
]
OWN_TYPES = ["np.int64(7)", "np.float32(0.5)", "np.bool_(True)", "pd.Timestamp(NOON)"]


def make_task(app, function, **annotations):
    function.__annotations__ = annotations
    return app.task(name="task", retry=stowq.Retry(attempts=1))(function)


@pytest.mark.parametrize(("kind", "value", "expected"), TAKEN)
def test_an_argument_and_a_result_arrive_as_the_annotated_type(app, kind, value, expected):
    received, kind, value = [], evaluated(kind), evaluated(value)
    before = repr(value)

    def task(argument):
        received.append(argument)
        return value

    with app.testing() as test:
        job = make_task(app, task, argument=kind, **{"return": kind}).enqueue(value)
        test.drain()
        assert repr(received[0]) == repr(job.result()) == repr(expected)
    assert repr(value) == before


@pytest.mark.parametrize(("kind", "value"), [*REFUSED, ("float", "np.int64(2**53 + 1)")])
def test_an_argument_that_would_lose_something_is_refused_by_name(app, kind, value):
    task = make_task(app, lambda before, culprit, after: None, culprit=evaluated(kind))
    with app.testing(), pytest.raises(TypeError, match="argument 'culprit'"):
        task.enqueue(1, evaluated(value), 3)


def test_an_argument_that_the_format_cannot_hold_is_named(app):
    with pytest.raises(ValueError, match="argument 'culprit'"):
        make_task(app, lambda before, culprit: None).enqueue(1, 2**64)


def test_a_timestamp_keeps_its_offset(app):
    task = make_task(app, lambda when: when.isoformat(), when=datetime)
    when = NOON.replace(tzinfo=timezone(timedelta(hours=-5)))
    with app.testing() as test:
        job = task.enqueue(evaluated("pd.Timestamp")(when))
        test.drain()
        assert job.result() == when.isoformat()


@pytest.mark.parametrize("value", OWN_TYPES)
def test_the_annotation_may_be_the_librarys_own_type(app, value):
    value = evaluated(value)
    task = make_task(app, lambda value: value, value=type(value), **{"return": type(value)})
    with app.testing() as test:
        job = task.enqueue(value)
        test.drain()
        assert repr(job.result()) == repr(value)


def test_a_result_with_no_annotation_comes_back_as_plain_data(app):
    result = evaluated("{'mean': np.float64(1.5), 'rows': np.eye(1)}")
    with app.testing() as test:
        job = make_task(app, lambda: result).enqueue()
        test.drain()
        assert repr(job.result()) == "{'mean': 1.5, 'rows': [[1.0]]}"


@pytest.mark.parametrize("codec", ["msgpack", "json"])
def test_a_typed_queue_takes_and_refuses_the_same(tmp_path, codec):
    def open_queue(kind):
        return stowq.Queue(tmp_path / "q", type=evaluated(kind), codec=codec, durability="process")

    for kind, value, expected in TAKEN:
        if codec == "json" and expected != expected:
            continue
        with open_queue(kind) as queue, queue.reader() as reader:
            queue.enqueue(evaluated(value))
            with reader.try_recv() as message:
                assert repr(message.value) == repr(expected), value
    for kind, value in REFUSED:
        with open_queue(kind) as queue, pytest.raises((TypeError, ValueError)):
            queue.enqueue(evaluated(value))


def test_a_typed_topic_takes_them(tmp_path):
    with stowq.Bus(tmp_path / "bus") as bus:
        topic = bus.topic("readings", type=Reading)
        with topic.consumer("group") as consumer:
            topic.publish(evaluated("Reading(np.int64(1), np.ones(1))"))
            assert repr(consumer.recv(timeout=10).value) == repr(Reading(1, [1.0]))


@pytest.mark.parametrize(
    "buffer", ["bytearray", "memoryview", "lambda data: np.frombuffer(data, 'u1').repeat(2)[::2]"]
)
def test_a_codec_may_return_any_buffer(tmp_path, buffer):
    class Text:
        name = "text"
        encode = staticmethod(lambda value: evaluated(buffer)(value.encode()))
        decode = staticmethod(bytes.decode)

    with stowq.Queue(tmp_path / "q", codec=Text()) as queue, queue.reader() as reader:
        queue.enqueue("héllo")
        assert reader.try_recv().value == "héllo"
