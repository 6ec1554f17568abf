"""The pages that only show a list: tasks with their figures, workers, and schedules."""

from typing import Any

from django.http import HttpRequest

from stowq.contrib.django._backend import Backend
from stowq.contrib.django_admin._page import Page
from stowq.contrib.django_admin.models import Job
from stowq.tasks import JobCounts, TaskStats
from stowq.tasks._store.reports import STATES


class TaskPage(Page):
    def rows(self, request: HttpRequest, backend: Backend) -> dict[str, Any]:
        stats = backend.app.stats()
        tasks = [
            {
                "name": name,
                "counts": _by_state(each),
                "stats": each,
                "mean": each.seconds / each.successes if each.successes else None,
                "most": _bound_of_most(each),
            }
            for name, each in stats.tasks.items()
        ]
        queues = [{"name": name, "counts": _by_state(each)} for name, each in stats.queues.items()]
        return {"states": STATES, "tasks": tasks, "queues": queues}


class WorkerPage(Page):
    def rows(self, request: HttpRequest, backend: Backend) -> dict[str, Any]:
        # Whoever has a job's id may be able to fetch its result from the site.
        can_view_jobs = self.admin_site.get_model_admin(Job).has_view_permission(request)
        return {"workers": backend.app.workers(), "can_view_jobs": can_view_jobs}


class SchedulePage(Page):
    def rows(self, request: HttpRequest, backend: Backend) -> dict[str, Any]:
        return {"schedules": backend.app.schedules()}


def _by_state(counts: JobCounts) -> list[tuple[str, int]]:
    return [(state, getattr(counts, state)) for state in STATES]


def _bound_of_most(stats: TaskStats) -> float | None:
    """The lowest of the histogram's bounds within which 95% of the successes ended."""
    bounds = (bound for bound, jobs in stats.durations.items() if jobs >= 0.95 * stats.successes)
    return next(bounds, None) if stats.successes else None
