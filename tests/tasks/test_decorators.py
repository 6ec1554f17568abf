import asyncio
import functools
import json
import sqlite3
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pytest

import stowq
from stowq.tasks import current_job


@dataclass
class Order:
    number: int


def decorator(call):
    """Makes a decorator whose wrapper takes anything, from `call(function, *args, **kwargs)`."""

    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return call(function, *args, **kwargs)

        return wrapper

    return decorate


transparent = decorator(lambda f, *args, **kwargs: f(*args, **kwargs))
with_first = decorator(lambda f, *args, **kwargs: f("supplied", *args, **kwargs))
with_user = decorator(lambda f, *args, **kwargs: f(*args, user="ada", **kwargs))
showing_the_call = decorator(lambda f, *args, **kwargs: repr((args, sorted(kwargs.items()))))


def by_number(function):
    @functools.wraps(function)
    def wrapper(number, *args, twice=False, **kwargs):
        return function(Order(number * (1 + twice)), *args, **kwargs)

    return wrapper


def with_dry_run(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return "not run" if kwargs.pop("dry_run", False) else function(*args, **kwargs)

    return wrapper


def inspecting(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        assert hasattr(args[0], "__dict__") == hasattr(function, "__annotations__")
        return function(*args, **kwargs)

    return wrapper


def awaited(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return function("supplied", *args, **kwargs)

    return wrapper


def connected(db: sqlite3.Connection, order: Order, price: Decimal = Decimal(1)):
    return repr((db, order, price))


def unannotated(db, order: Order, *more: Decimal, **options: Order):
    return repr((db, order, more, options))


def checker_only(db: "Session", order: Order):  # noqa: F821
    return repr((db, order))


def convertible(root: Path, name: str):
    return repr((root, name))


def last(order: Order, user: str):
    return repr((order, user))


def all_optional(user: str = "", count: int = 1):
    return repr((user, count))


def priced(order: Order, price: Decimal = Decimal(1)) -> Order:
    return repr((order, price))


CALLS = {
    "supplies the first": (with_first(connected), (Order(1),), {}),
    "and a default is given": (with_first(connected), (Order(1), Decimal(2)), {}),
    "and the rest are keywords": (with_first(connected), (), {"order": Order(1)}),
    "with no annotation": (with_first(unannotated), (Order(1), Decimal(2)), {"a": Order(3)}),
    "of a type for the checker": (with_first(checker_only), (Order(1),), {}),
    "of a type that text becomes": (with_first(convertible), ("a.txt",), {}),
    "supplies a keyword": (with_user(last), (Order(1),), {}),
    "reads positions": (showing_the_call(priced), (Order(1), Decimal(2)), {}),
    "reads keywords": (showing_the_call(priced), (), {"order": Order(1)}),
    "reads both": (showing_the_call(priced), (Order(1),), {"price": Decimal(2)}),
    "has its own parameters": (by_number(priced), (7, Decimal(2)), {"twice": True}),
    "takes a keyword out": (with_dry_run(priced), (Order(1),), {"dry_run": True}),
    "names special attributes": (inspecting(priced), (Order(1),), {}),
    "reads positions that are not the first": (showing_the_call(all_optional), (5,), {}),
    "stacked": (transparent(with_user(transparent(last))), (Order(1),), {}),
    "in a partial": (functools.partial(with_user(last)), (Order(1),), {}),
    "written in C": (functools.cache(convertible), (Path("a"), "b"), {}),
    "async": (awaited(connected), (Order(1),), {}),
}


@pytest.mark.parametrize("case", CALLS)
def test_what_works_in_a_direct_call_works_as_a_job(app, case):
    function, args, kwargs = CALLS[case]
    task = app.task(name="task", retry=stowq.Retry(attempts=1))(function)
    direct = task(*args, **kwargs)
    with app.testing() as test:
        job = task.enqueue(*args, **kwargs)
        test.drain()
        assert job.result() == (asyncio.run(direct) if case == "async" else direct)


def test_each_job_of_a_batch_or_an_outbox_keeps_the_shape_of_its_call(make_app, tmp_path):
    connect = functools.partial(sqlite3.connect, tmp_path / "shop.db")
    app, calls = make_app(outbox=connect), [(Order(1),), (Order(2), Decimal(3))]
    task = app.task(with_first(connected))
    with app.testing() as test:
        with (database := connect()):
            jobs = task.enqueue_many(calls) + task.using(outbox=database).enqueue_many(calls)
        database.close()
        test.drain()
        assert [job.result() for job in jobs] == [task(*call) for call in calls] * 2


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        (("one",), {}, "argument 'order'"),
        ((Order(1), Decimal(1), 3), {}, "too many"),
        ((Order(1),), {"prize": 1}, "unexpected keyword argument 'prize'"),
    ],
)
def test_a_call_that_fits_no_way_is_still_refused(app, args, kwargs, words):
    with pytest.raises(TypeError, match=words):
        app.task(transparent(priced)).enqueue(*args, **kwargs)


def test_plain_data_still_becomes_the_annotated_type(app):
    task = app.task(transparent(priced))
    with app.testing() as test:
        job = task.enqueue({"number": 1}, "2.50")
        test.drain()
        assert job.result() == priced(Order(1), Decimal("2.50"))


def test_a_schedule_may_have_its_arguments_from_a_decorator(app):
    runs = []
    app.cron("@daily", name="tidy")(with_first(lambda db: runs.append((db, current_job().headers))))
    with app.testing() as test:
        test.run_for(86_400)
    assert runs == [("supplied", {})]


@pytest.mark.parametrize(
    ("old", "new", "keywords"),
    [
        (lambda payer, payee: None, lambda payee, payer: json.dumps({payer: payee}), {}),
        (
            lambda payer="", payee="": None,
            lambda payee="", payer="": json.dumps({payer: payee}),
            {},
        ),
        (
            lambda payer, payee, *more: None,
            lambda payee, payer, *more: json.dumps({payer: payee}),
            {"dry_run": False},
        ),
    ],
    ids=["required", "optional", "beside a decorator's keyword"],
)
def test_a_stored_job_outlives_a_change_in_the_order_of_parameters(make_app, old, new, keywords):
    job = make_app().task(name="pay")(with_dry_run(old)).enqueue("ann", "bob", **keywords)
    app = make_app()
    app.task(name="pay")(with_dry_run(new))
    with app.worker(burst=True):
        pass
    assert job.result(0) == '{"ann": "bob"}'
