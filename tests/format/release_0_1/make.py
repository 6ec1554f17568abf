"""Make the archives that the tests beside this open: PYTHONPATH=tests python make.py NEW_FOLDER

It ran once, on the wheel of 0.1.0 with the extras cron, nats and server, and nats-server 2.9.10.
The archives are never made again, since they stand for what users have. Unlike git, tar keeps
modes, FIFOs and empty folders. Each has a facts.json, with the ids and secrets that 0.1 handed out.

No date matters to the tests: libfaketime puts stowq in 2020, and every wait and retention either
ended within a week of that or lasts 50 years or more. The NATS server's clock cannot be moved, so
its short waits ended minutes after this ran.
"""

import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

import stowq
from rig import faketime

THEN = datetime(2020, 3, 1, tzinfo=UTC).timestamp()
HOUR, DAY = 3600, 86_400
CENTURY = 36_500 * DAY
STOWQ = Path(sys.executable).with_name("stowq")
STARTED = time.time()
# Under libfaketime 0.9.10, time.sleep fails with EINVAL.
SLEEP = "import threading, time; time.sleep = threading.Event().wait"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def remember(**facts):
    file = Path("facts.json")
    known = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(known | facts | {"time": time.time()}, indent=1))


def die(*_still_open):
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def running(*command, end=signal.SIGTERM, **options):
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, end)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def soon(location):
    return 90 if "://" in location else HOUR


def queue(location):
    options = {"keep": CENTURY, "dedup_window": CENTURY, "max_dead": 10, "max_items": 100}
    jobs = stowq.nats.Queue(f"{location}/jobs", groups=["main", "paused"], **options)
    values = ["acked", "dead", "broken", "retry far", "retry due", "cancelled", "held"]
    at = {value: jobs.enqueue(value, dedup_id=value) for value in values}
    jobs.cancel(at["cancelled"], group="main")
    reader = jobs.reader("main")
    reader.recv().ack()
    reader.recv().reject("rejected")
    reader.recv().reject("mend me")
    reader.recv().nack("not this century", delay=CENTURY)
    reader.recv().nack("not now", delay=soon(location))
    held = reader.recv()
    jobs.replace_dead(at["broken"], "mended", group="main")
    jobs.add_group("late", start="latest")
    jobs.pause("paused")
    at["far"] = jobs.enqueue("far", delay=CENTURY)
    at["due"] = jobs.enqueue("due", delay=soon(location))
    at["headers"] = jobs.enqueue("headers", headers={"a": "b", "é": "ключ"})
    jobs.enqueue(b"bytes")
    with stowq.nats.Queue(f"{location}/jobs", codec="json") as as_json:
        as_json.enqueue({"json": True})
    with stowq.nats.Queue(f"{location}/newest", max_items=3, overflow="drop_oldest") as newest:
        for number in range(6):
            newest.enqueue(number)
    remember(positions=at)
    die(held)


def bus(location):
    bus = stowq.Bus(location)

    def fill(name, count, **options):
        topic = bus.topic(name, **options)
        topic.add_group("unread")
        for number in range(count):
            topic.publish(number)
        return topic

    orders = bus.topic("orders", partitions=3, partitioner="murmur2")
    orders.add_group("unread")
    published = []

    def order(numbers):
        for number in numbers:
            key = f"customer-{number % 5}"
            receipt = orders.publish({"number": number}, key=key, headers={"trace": f"t{number}"})
            published.append([receipt.partition, receipt.offset, key, number])

    order(range(6))
    with orders.consumer("billing", auto_commit=False) as consumer:
        for _ in range(6):
            consumer.recv()
        consumer.commit()
    order(range(6, 9))
    orders.add_group("late", start="latest")
    order(range(9, 12))

    fill("newest", 12, capacity=5, overflow="drop_oldest")
    fill("counted", 10, retention=stowq.Retention(count=3))
    fill("lasting", 3, retention=stowq.Retention(age=CENTURY))
    pressure = stowq.Backpressure(high=0.9, low=0.1, lag=50, slow_consumer="advance")
    full = {"capacity": 2, "overflow": "reject", "ordering": "partition"}
    fill("full", 2, codec="json", backpressure=pressure, **full)
    fill("custom", 0, partitions=2, partitioner=lambda key, count: 1).publish(0, key="any")
    if "://" not in location:
        fill("daily", 3, retention=stowq.Retention(age=DAY))
        with fill("read", 3).consumer("unread") as consumer:
            consumer.recv_many(3)
            consumer.commit()

    refunds = bus.topic("refunds", ordering="none", max_dead=10)
    calls = []

    def refund(event):
        calls.append(event.value)
        if event.value == "bad":
            raise LookupError("no such order")

    for group, wait in {"dead": 0, "due": soon(location), "far": CENTURY}.items():
        refunds.subscribe(group=group, retry=stowq.Retry(delays=[wait]))(refund)
    with bus.running():
        refunds.publish("bad")
        refunds.publish("good")
        wait_until(lambda: len(calls) == 7)
    wait_until(lambda: bus.topic("counted").stats().groups["unread"].lag == 3)

    # The process dies as a member, and beside a consumer with no group, with events in hand.
    members = [orders.consumer("billing"), orders.consumer(start="earliest")]
    in_hand = [member.recv() for member in members]
    remember(orders=published)
    die(members, in_hand)


def worker(**how):
    return running(STOWQ, "worker", "shop:app", "--log-level", "ERROR", **how)


def succeeded():
    log = Path("succeeded.log")
    return dict(map(str.split, log.read_text().splitlines())) if log.exists() else {}


def schedules(location):
    """A month before the rest, so that each schedule then has a tick to catch up on."""
    os.environ["SHOP_TASKS"] = location
    subprocess.run([STOWQ, "worker", "shop:app", "--burst"], check=True)
    die()


def tasks(location):
    os.environ["SHOP_TASKS"] = location
    from shop import Order, charge, describe, double, rare, slow

    database, jobs = sqlite3.connect("shop.db"), {}

    def through_outbox(text, **options):
        with database:
            return describe.using(outbox=database, **options).enqueue(text)

    def reach(**states):
        wait_until(lambda: all(jobs[name].state == state for name, state in states.items()))

    with worker():
        jobs["succeeded"] = double.enqueue(Order(17, Decimal("9.90")))
        jobs["second_try"] = charge.enqueue("busy")
        jobs["dead"] = charge.enqueue("broken")
        jobs["given_up"] = charge.enqueue("stolen")
        jobs["retry_due"] = charge.enqueue("busy", soon(location))
        jobs["retry_far"] = charge.enqueue("busy", CENTURY)
        jobs["outbox_done"] = through_outbox("outbox_done")
        jobs["outbox_moved"] = through_outbox("outbox_moved", delay=soon(location))
        for task in (rare, rare, slow):
            task.enqueue().result(60)
        jobs["limited"] = slow.enqueue()
        reach(succeeded="succeeded", second_try="succeeded", outbox_done="succeeded")
        reach(dead="dead", given_up="dead", retry_due="scheduled", retry_far="scheduled")
        reach(outbox_moved="scheduled", limited="scheduled")
        wait_until(lambda: {"leap-day", "leap-second"} <= succeeded().keys())
    with worker(env=os.environ | {"SHOP_DEFAULTS": "1"}):
        jobs["kept_a_day"] = describe.enqueue("kept_a_day")
        reach(kept_a_day="succeeded")
    with worker(end=signal.SIGKILL):
        jobs["running"] = charge.enqueue("endless")
        reach(running="running")

    jobs["queued"] = double.enqueue(Order(18, Decimal("0.5")))
    jobs["mail"] = describe.using(queue="mail", headers={"tenant": "ada"}).enqueue("mail")
    jobs["due"] = describe.using(delay=soon(location)).enqueue("due")
    jobs["far"] = describe.using(delay=CENTURY).enqueue("far")
    jobs["cancelled"] = describe.enqueue("cancelled")
    jobs["outbox_row"] = through_outbox("outbox_row", headers={"tenant": "lin"})
    jobs["outbox_cancelled"] = through_outbox("outbox_cancelled")
    assert jobs["cancelled"].cancel() and jobs["outbox_cancelled"].cancel()
    if "://" not in location:
        for number in range(3):
            jobs[f"keyed_{number}"] = describe.using(key="account").enqueue(f"keyed_{number}")
    jobs["deduplicated"] = describe.using(dedup_id="once").enqueue("deduplicated")
    ticks = {name: succeeded()[name] for name in ("leap-day", "leap-second")}
    os.remove("succeeded.log")
    remember(jobs={name: job.id for name, job in jobs.items()} | ticks)
    die()


class Endpoint(BaseHTTPRequestHandler):
    """A body says how it is answered."""

    ids = {}  # noqa: RUF012

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        self.ids[f"{self.path} {body}"] = self.headers["webhook-id"]
        if body == "in flight":
            threading.Event().wait()
        self.send_response_only({"refused": 500, "later": 503}.get(body, 200))
        if body == "later":
            self.send_header("Retry-After", str(HOUR))
        self.end_headers()

    do_PUT = do_POST


def streams(path):
    endpoint = ThreadingHTTPServer(("127.0.0.1", 0), Endpoint)
    threading.Thread(target=endpoint.serve_forever, daemon=True).start()
    address, port = f"127.0.0.1:{endpoint.server_port}", free_port()
    with running(STOWQ, "serve", path, "--port", str(port), end=signal.SIGKILL):
        wait_until(lambda: listens(port))
        key = Path(path, "api-key").read_text().strip()
        client = httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers={"X-API-Key": key}, trust_env=False
        )

        def admin(method, route, **fields):
            answer = client.request(method, f"/admin/streams{route}", json=fields or None)
            return answer.raise_for_status().content and answer.json()

        def send(stream, *bodies, route="", headers=None):
            for body in bodies:
                url = f"/streams/{stream}/ingest{route}"
                client.post(url, content=body, headers=headers).raise_for_status()

        def reach(stream, **counts):
            stats = f"/{stream}/stats"
            wait_until(lambda: counts.items() <= admin("GET", stats)["relays"][0].items())

        retries = {"retryAttempts": 2, "retryBackoffMs": 1, "timeoutMs": 600_000}
        kept = {"ingestKey": "key-of-the-shop", "keepHeaders": ["X-Event"]}
        admin("POST", "", streamId="orders", displayName="Orders", **kept)
        url, headers = f"http://user:password@{address}/orders", {"X-Token": "relay-token"}
        admin("POST", "/orders/relays", endpointUrl=url, headers=headers, **retries)
        admin("POST", "/orders/relays", endpointUrl=f"http://{address}/deleted")
        send("orders", "delivered")
        wait_until(lambda: admin("GET", "/orders/metrics")["totalMessagesRelayed"] == 2)
        admin("DELETE", "/orders/relays/2")
        headers = {"Content-Type": "text/plain", "X-Event": "paid"}
        send("orders", "refused", "later", "in flight", headers=headers)
        reach("orders", dead=1, delayed=1, inFlight=1)

        signed = {"hmac": {"scheme": "hex", "secret": "secret-of-the-sender"}}
        admin("POST", "", streamId="ordered", orderingRequired=True, **signed)
        holding = {"httpMethod": "PUT", "onDead": "hold", "backoff": "exponential"}
        url = f"http://{address}/ordered"
        admin("POST", "/ordered/relays", endpointUrl=url, **holding, **retries)
        send("ordered", "refused", "second", "third")
        reach("ordered", dead=1)

        sizes = {"channelCapacity": 7, "batchMaxSize": 6, "batchIntervalMs": 5}
        admin("POST", "", streamId="archive", retentionHours=CENTURY / 2 / HOUR, **sizes)
        send("archive", '{"line": 1}\n{"line": 2}', route="/batch")
        admin("POST", "", streamId="weekly")
        send("weekly", "kept a week")
        collector = {"otelEndpoint": f"http://{address}", "relayWorkerCount": 2}
        admin("POST", "", streamId="disabled", enabled=False, **collector)
        admin("POST", "", streamId="deleted")
        admin("DELETE", "/deleted")

        routes = ["", "/orders/relays", "/ordered/relays", "/orders/relays/1/secret"]
        routes += ["/orders/relays/1/dead", "/archive/messages"]
        answers = {route: admin("GET", route) for route in routes}
        wait_until(lambda: "/orders in flight" in Endpoint.ids)
        remember(address=address, key=key, answers=answers, webhook_ids=Endpoint.ids)
    die()


def in_2020(folder, step, location, *, days=0):
    folder.mkdir(exist_ok=True)
    with TemporaryDirectory() as modules:
        Path(modules, "sitecustomize.py").write_text(SLEEP)
        variables = os.environ | faketime.shifted_by(THEN + days * DAY - STARTED)
        variables["PYTHONPATH"] = f"{modules}:{Path(__file__).parent}:{Path(__file__).parents[2]}"
        command = [sys.executable, __file__, step.__name__, location]
        assert subprocess.run(command, cwd=folder, env=variables).returncode == -signal.SIGKILL


def make(root):
    assert stowq.__version__ == "0.1.0"
    os.umask(0o022)
    (root / "nats").mkdir(parents=True)
    in_2020(root / "bus", bus, "bus")
    in_2020(root / "streams", streams, "streams")
    in_2020(root / "tasks", schedules, "tasks", days=-30)
    in_2020(root / "tasks", tasks, "tasks")
    port = free_port()
    url, options = f"nats://127.0.0.1:{port}", ["--addr", "127.0.0.1", "--port", str(port)]
    with running("nats-server", "--jetstream", "--store_dir", root / "nats", *options):
        wait_until(lambda: listens(port))
        in_2020(root / "nats", queue, url)
        in_2020(root / "nats", bus, f"{url}/bus")
        in_2020(root / "nats", schedules, f"{url}/tasks", days=-30)
        in_2020(root / "nats", tasks, f"{url}/tasks")
    for name in ("bus", "streams", "tasks", "nats"):
        tar = ["tar", "--create", "--gzip", "--sort=name", "--numeric-owner", "--owner=0"]
        subprocess.run([*tar, "-f", root / f"{name}.tar.gz", "-C", root / name, "."], check=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        make(Path(sys.argv[1]).absolute())
    else:
        globals()[sys.argv[1]](sys.argv[2])
