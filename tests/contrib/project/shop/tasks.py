import os
import time

from django.db import transaction
from django.urls import get_script_prefix, set_script_prefix
from django.utils import timezone, translation

from shop.api import signals, tasks
from shop.models import Order
from stowq.tasks import GiveUp, current_job


class OutOfStock(Exception):
    pass


@tasks.task
def ship(order, *, note=""):
    Order.objects.filter(pk=order).update(shipped=True)
    return {"shipped": (order, note)}


@tasks.task(queue_name="mail")
async def count_orders():
    return await Order.objects.acount()


@tasks.task(takes_context=True)
def flaky(context, failures):
    if context.attempt <= failures:
        raise OutOfStock("none left") if context.attempt == 1 else KeyError("sku")
    return [context.attempt, context.task_result.id, len(context.task_result.errors)]


@tasks.task
def stuck():
    time.sleep(3600)


@tasks.task
def not_json():
    return object()


def not_a_task():
    print("called", flush=True)


@tasks.default_task_backend.app.cron("@daily")
def tidy():
    Order.objects.filter(shipped=True).delete()


def announce(signal, task_result, **kwargs):
    # In one write, since two jobs' threads may announce at once.
    print(f"signal {task_result.task.name} {task_result.status}\n", end="", flush=True)


signals.task_started.connect(announce)
signals.task_finished.connect(announce)


def wrap(item):
    return f"wrapped {item}"


wrap_later = tasks.task(wrap)


@tasks.task
def surroundings(change):
    seen = [translation.get_language(), timezone.get_current_timezone_name(), get_script_prefix()]
    if change:
        translation.activate("de")
        timezone.activate("Asia/Tokyo")
        set_script_prefix("/elsewhere/")
    return seen


@tasks.task
async def surroundings_async(change):
    return surroundings.func(change)


@tasks.task
def place(item, leave_open):
    if leave_open:
        transaction.atomic().__enter__()
    Order.objects.create(item=item)


@tasks.task
def crash():
    os._exit(1)


@tasks.default_task_backend.app.task
async def recount():
    return await Order.objects.acount()


@tasks.task(priority=7, queue_name="mail")
def echo(*args, **kwargs):
    return [args, kwargs]


@tasks.task
def gather():
    backend = tasks.default_task_backend
    return [backend.get_result(job.id).return_value for job in current_job().after]


@tasks.task
def report(text, fail=False):
    me = current_job()
    me.step(text, str, text)
    me.progress(1234, 2000, text)
    if fail:
        raise GiveUp(text)
    return text


@tasks.task
def wait_for_cancel():
    while not current_job().cancelled:
        time.sleep(0.01)


@tasks.default_task_backend.app.cron("0 3 1 1 *")
@tasks.task(priority=-3, queue_name="mail", takes_context=True)
def new_year(context, greeting="cheers"):
    return greeting
