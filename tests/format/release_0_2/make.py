"""Make the archives that the tests beside this open: PYTHONPATH=tests python make.py /srv/shop

It ran once, on the wheel of 0.2 with Celery 5.7, Dramatiq 2.2 and nats-server 2.9.10.
The archives are never made again, since they stand for what users have. Each was left by a kill,
and has a facts.json with the ids and secrets that 0.2 handed out. A bus's causes hold its path.

No date matters to the tests: libfaketime puts stowq in 2020, and every wait and retention either
ended within a month of that or lasts 50 years or more. The NATS server's clock cannot be moved, so
nothing there is held or has a short wait. Nor does uptime matter: a loan goes by the monotonic
clock, so its lease is short enough to wait for, should a machine's be within it.
"""

import json
import os
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import stowq
from format.release_0_2.apps import CENTURY, DAY, HOUR, actors, shop
from rig import celery_app, faketime, jetstream
from rig.processes import Children
from rig.waiting import DEADLINE, eventually
from streams.receivers import Receiver
from streams.servers import Server, answer
from streams.workers import Group

THEN = datetime(2020, 2, 1, tzinfo=UTC).timestamp()
# Under libfaketime 0.9.10, time.sleep fails with EINVAL. The rest keeps the machine's name and
# paths out of workers' records and tracebacks.
SITE = """
import re, socket, threading, time, traceback
time.sleep = threading.Event().wait
socket.gethostname = lambda: "shop.example"
show = traceback.StackSummary.format_frame_summary
traceback.StackSummary.format_frame_summary = lambda *args, **options: re.sub(
    'File "[^"]*/', 'File "', show(*args, **options)
)
"""


def die(children, **facts):
    children.close()
    Path("facts.json").write_text(json.dumps(facts | {"time": time.time()}, indent=1))
    os.kill(os.getpid(), signal.SIGKILL)


def bus(children, path):
    with stowq.Bus(path) as bus:
        prices = bus.topic("prices", compact=True, keep=CENTURY)
        # Enough that is replaced to be worth compacting.
        stale = [("tea", "?" * 10_000)] * 200
        for key, price in [("milk", 250), ("rice", 90), *stale, ("tea", 320)]:
            prices.publish(price, key=key)
        prices.delete("milk")
    bus = stowq.Bus(path)
    eventually(lambda: len(list(bus.topic("prices").replay())) == 3)

    orders, published = bus.topic("orders", partitions=2, dedup_window=CENTURY), []
    orders.add_group("unread")
    for number in range(12):
        if number == 6:
            with orders.consumer("billing") as consumer:
                for _ in range(6):
                    consumer.recv()
                consumer.commit()
            orders.configure(partitions=5)
        receipt = orders.publish(number, key=f"customer-{number % 6}", dedup_id=f"order-{number}")
        published.append([receipt.partition, receipt.offset])

    deleted = bus.topic("deleted", partitions=2)
    deleted.add_group("unread")
    deleted.publish("gone")
    bus.delete_topic("deleted")

    # Each payment causes an invoice. The last is still in hand at the kill.
    payments, invoices = bus.topic("payments"), bus.topic("invoices")
    payments.publish_many(["committed", "dead", "in hand"])
    consumer = payments.consumer("billing", auto_commit=False)
    for value in ("committed", "dead", "in hand"):
        invoices.publish(value, cause=(event := consumer.recv()))
        if value == "dead":
            event.reject("no such card")
            consumer.commit()
    die(children, orders=published)


def work(location):
    shop(location, mended=False).app.worker(processes=0).run()


def tasks(children, location):
    app, _, note, join, ship, rare = vars(shop(location)).values()
    is_local, worker = "://" not in location, children.python(work, location)
    jobs = {"succeeded": note.using(job_name="first").enqueue("succeeded")}
    for tenant in ("ada", "ada", "lin"):
        rare.using(tenant=tenant if is_local else None).enqueue("spent").result(DEADLINE)
    jobs["succeeded"].result(DEADLINE)
    jobs["dead"] = ship.enqueue("dead")
    eventually(lambda: jobs["dead"].state == "dead")
    if is_local:
        jobs["killed"] = ship.enqueue("killed")
        eventually(lambda: jobs["killed"].info().progress)
    worker.signal(signal.SIGKILL if is_local else signal.SIGTERM)
    worker.wait()

    waiting = {
        "low": {"priority": -5},
        "high": {"priority": 50, "expires": CENTURY},
        "expired": {"priority": 50, "expires": HOUR},
        "far": {"delay": CENTURY},
        "named": {"job_name": "second"},
        "unique": {"unique": "only one"},
    }
    if is_local:
        waiting |= {name: {"tenant": name[:3], "priority": 9} for name in ("ada1", "ada2", "lin1")}
    jobs |= {name: note.using(**options).enqueue(name) for name, options in waiting.items()}
    jobs["blocked"] = join.using(after=[jobs[n] for n in ("succeeded", "dead", "low")]).enqueue()
    jobs["alert"] = note.using(after=[jobs["expired"]], when="failed").enqueue("alert")
    app.schedule("daily", note, every=DAY, args=("daily",))
    app.schedule("leap", note, cron="0 3 29 2 *", tz="Europe/Berlin", args=("leap",))
    die(children, jobs={name: job.id for name, job in jobs.items()})


def streams(children, path):
    receiver, server = Receiver(), Server(children, Path(path))
    orders = server.create("orders", ingestKey="the-old-key", retentionHours=CENTURY / 2 / HOUR)
    orders.change(ingestKey="the-new-key", overlapSeconds=DAY)
    orders.relay(receiver, filter={"body": {"type": "invoice.*"}})
    secrets = [
        orders.get("/relays/1/secret"),
        answer(orders.call("POST", "/relays/1/secret/rotate")),
    ]
    group = Group.add(orders, retryBackoffMs=1)
    position = orders.send(b'{"type": "invoice.paid"}', {"Idempotency-Key": "once"})
    orders.send(b"on loan")
    orders.wait_for(relayed=1, filtered=1)
    assert group.settle("ack", group.receive(max=1)) == []
    answer(orders.call("POST", "/relays/1/pause"))
    orders.send_lines([b'{"type": "user.new"}', b'{"type": "invoice.sent"}'])
    loan = group.receive(max=1, leaseSeconds=3)
    secrets = [each["signingSecret"] for each in secrets]
    die(children, url=receiver.url, secrets=secrets, position=position, loan=loan)


def celery(children, path):
    from celery import chord

    path, settings = Path(path).absolute(), {"result_expires": CENTURY}
    app = celery_app.make_app(path, **settings)
    add, total, echo, fail = (app.tasks[name] for name in ("add", "total", "echo", "fail"))
    worker = celery_app.start_worker(children, path, "--pool=solo", **settings)
    sent = {"dead": fail.delay()}
    sent["chord"] = chord([add.s(1, 2), add.s(3, 4).set(countdown=HOUR)], total.s()).delay()
    sent["succeeded"] = echo.delay("succeeded")
    sent["succeeded"].get(DEADLINE)
    assert [part.state for part in sent["chord"].parent.results] == ["SUCCESS", "PENDING"]
    worker.kill()
    waiting = {"low": {"priority": 9}, "high": {}, "far": {"countdown": CENTURY}}
    sent |= {name: echo.apply_async([name], **options) for name, options in waiting.items()}
    die(children, ids={name: result.id for name, result in sent.items()})


def dramatiq(children, path):
    app = actors(path, mended=False)
    sent = {name: app.note.send(name) for name in ("succeeded", "dead")}
    app.worker.start()
    app.broker.join("default")
    app.worker.stop()
    for name, options in {
        "low": {},
        "high": {"broker_priority": 50},
        "due": {"delay": HOUR * 1000},
        "far": {"delay": CENTURY * 1000},
    }.items():
        sent[name] = app.note.send_with_options(args=(name,), **options)
    assert app.barrier.create(parties=2) and not app.barrier.wait(block=False)
    die(children, messages={name: message.asdict() for name, message in sent.items()})


def make(root):
    os.umask(0o022)
    with TemporaryDirectory() as scratch, Children() as children:
        Path(scratch, "sitecustomize.py").write_text(SITE)
        variables = os.environ | faketime.shifted_by(THEN - time.time())
        variables["PYTHONPATH"] = f"{scratch}:{Path(__file__).parents[2]}"
        steps = {name: [name, name] for name in ("bus", "tasks", "streams", "celery", "dramatiq")}
        server = jetstream.Server(children, scratch)
        steps["nats"] = ["tasks", f"{server.url}/tasks"]
        for name in steps:
            (root / name).mkdir(parents=True)
        server.store.symlink_to(root / "nats")
        server.start()
        for name, step in steps.items():
            command = [sys.executable, __file__, *step]
            ended = subprocess.run(command, cwd=root / name, env=variables)
            assert ended.returncode == -signal.SIGKILL
        server.process.signal(signal.SIGTERM)
        server.process.wait()
    tar = ["tar", "--create", "--gzip", "--sort=name", "--numeric-owner", "--owner=0", "--group=0"]
    for name in steps:
        files = ["-f", root / f"{name}.tar.gz", "-C", root / name, "."]
        subprocess.run([*tar, f"--mtime=@{THEN:.0f}", *files], check=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        make(Path(sys.argv[1]).absolute())
    else:
        with Children() as started:
            globals()[sys.argv[1]](started, sys.argv[2])
