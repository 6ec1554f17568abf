from asgiref.sync import sync_to_async
from django.db import connection
from django.test import TestCase
from django.test.utils import CaptureQueriesContext

from shop.api import tasks
from shop.models import Order
from shop.tasks import count_orders, ship


class Shipping(TestCase):
    def test_an_order_is_shipped_and_tidied_away(self):
        with tasks.default_task_backend.app.testing() as test:
            order = Order.objects.create(item="tea")
            result = ship.enqueue(order.pk)
            test.drain()
            result.refresh()
            self.assertEqual(result.return_value, {"shipped": [order.pk, ""]})
            test.run_for(86_400)
            self.assertFalse(Order.objects.exists())

    def test_an_async_task_runs_in_the_transaction_of_the_test(self):
        with tasks.default_task_backend.app.testing() as test:
            Order.objects.create(item="tea")
            result = count_orders.enqueue()
            test.drain()
            result.refresh()
            self.assertEqual(result.return_value, 1)

    async def test_an_async_test_runs_both_kinds_in_its_transaction(self):
        async with tasks.default_task_backend.app.testing() as test:
            for count, drain in enumerate([test.drain_async, sync_to_async(test.drain)], start=1):
                order = await Order.objects.acreate(item="tea")
                await ship.aenqueue(order.pk)
                result = await count_orders.aenqueue()
                await drain()
                await result.arefresh()
                self.assertEqual(result.return_value, count)
                self.assertEqual(await Order.objects.filter(shipped=True).acount(), count)

    def test_the_queries_of_tasks_are_counted(self):
        with tasks.default_task_backend.app.testing() as test:
            ship.enqueue(1), ship.enqueue(2)
            with CaptureQueriesContext(connection) as queries:
                test.drain()
            self.assertEqual(sum(each["sql"].startswith("UPDATE") for each in queries), 2)
