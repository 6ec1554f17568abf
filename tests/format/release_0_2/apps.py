"""The applications whose jobs and messages are stored. Celery's is the rig's."""

import threading
from types import SimpleNamespace

import stowq
from stowq.tasks import GiveUp, current_job

HOUR, DAY = 3600, 86_400
CENTURY = 36_500 * DAY


def shop(location, *, mended=True):
    """Its `calls` are what has run in this process, in order."""
    app, calls = stowq.Tasks(location, keep_results=None), []

    @app.task(name="note")
    def note(text: str) -> str:
        calls.append(text)
        return text

    @app.task(name="join")
    def join() -> list[object]:
        return [job.result(0) for job in current_job().after]

    @app.task(name="ship", retry=stowq.Retry(delays=[0]))
    def ship(fate: str) -> str:
        job = current_job()
        receipt = job.step("charge", lambda: "charged again" if mended else "charged once")
        if not mended:
            job.progress(1, total=2, note="charged")
            if fate == "dead":
                raise GiveUp("no such address")
            threading.Event().wait()
        return receipt

    per_tenant = {} if "://" in location else {"tenant_rate_limit": "2/36500d"}

    @app.task(name="rare", rate_limit="4/36500d", **per_tenant)
    def rare(text: str) -> None:
        calls.append(text)

    return SimpleNamespace(app=app, calls=calls, note=note, join=join, ship=ship, rare=rare)


def actors(path, *, mended=True):
    import dramatiq
    from dramatiq.rate_limits import Barrier
    from dramatiq.results import Results

    from stowq.contrib.dramatiq import Broker, RateLimiterBackend, ResultBackend

    results, counters, calls = ResultBackend(path), RateLimiterBackend(path), []
    storing = Results(backend=results, store_results=True, result_ttl=CENTURY * 1000)
    broker = Broker(path, middleware=[dramatiq.middleware.Retries(max_retries=0), storing])

    @dramatiq.actor(broker=broker)
    def note(text):
        if text == "dead" and not mended:
            raise LookupError("no such order")
        calls.append(text)
        return text

    return SimpleNamespace(
        broker=broker,
        results=results,
        counters=counters,
        calls=calls,
        note=note,
        barrier=Barrier(counters, "both halves", ttl=CENTURY * 1000),
        worker=dramatiq.Worker(broker, worker_threads=1, worker_timeout=50),
    )
