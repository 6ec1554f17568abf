"""From Python 3.14 on, an annotation is evaluated only when it is read, and needs no quotes."""

import sys

import pytest

HEAD = "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
SOURCE = """
import dataclasses, functools, typing
import stowq

if typing.TYPE_CHECKING:
    from checker import Receipt, Session

app = stowq.Tasks("tasks")

def with_session(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("session", *args, **kwargs)
    return wrapper

def show(order: Order, also: list[Order] | None = None) -> Order:
    return order

plain = app.task(show)
partial = app.task(name="partial")(functools.partial(show, also=[]))

@app.task
@with_session
def decorated(session: Session, order: Order) -> Order:
    return order

@app.task
def unknown_result(order: Order) -> Receipt:
    return order.line.count

@app.task
def unknown_argument(session: Session): ...

@app.cron("@daily")
def scheduled() -> Order: ...

@dataclasses.dataclass
class Order:
    line: Line

@dataclasses.dataclass
class Line:
    count: int

with app.testing() as test:
    jobs = [task.enqueue(Order(Line(2))) for task in (plain, partial, decorated, unknown_result)]
    test.drain()
    print(*(job.result() for job in jobs))
    try:
        unknown_argument.enqueue(1)
    except TypeError as error:
        print(error)
"""


@pytest.mark.parametrize("head", sorted({HEAD, "from __future__ import annotations\n"}), ids=len)
def test_an_annotation_may_name_what_is_defined_further_down(children, tmp_path, head):
    (tmp_path / "shop.py").write_text(head + SOURCE)
    results, refusal = children.start(sys.executable, "shop.py", cwd=tmp_path).finish()
    assert results == "Order(line=Line(count=2)) " * 3 + "2"
    assert "'Session' is not defined; a task's types must exist at run time" in refusal
