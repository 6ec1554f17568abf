"""The list of jobs and a job's own page. A POST to either cancels or retries."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.contrib import messages
from django.contrib.admin.utils import quote, unquote
from django.core.exceptions import BadRequest, PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, reverse

from stowq._admin.text import counted
from stowq._errors import DecodeError, NotFound
from stowq.contrib.django import _api
from stowq.contrib.django._backend import Backend
from stowq.contrib.django_admin._page import Page, backends
from stowq.tasks import Job
from stowq.tasks._store.reports import STATES
from stowq.tasks._store.status import WAITING

_PAGE = 100
_FILTERS = ("state", "task", "queue", "tenant", "before")
# For each button: what it does, what that is called, and the jobs that it is for.
_ACTIONS: dict[str, tuple[Callable[[Job[Any]], bool], str, str]] = {
    "cancel": (Job.cancel, "Cancelled", "waiting"),
    "stop": (lambda job: job.cancel(running=True), "Cancelled", "waiting or running"),
    "retry": (Job.retry, "Retried", "dead"),
}


class JobPages(Page):
    def get_urls(self) -> list[URLPattern]:
        # The admin's "Recent actions" link to the view that is named "change".
        return [*super().get_urls(), self.route("<str:quoted>/", self.job_view, "change")]

    def list_view(self, request: HttpRequest) -> HttpResponse:
        if request.method == "POST":
            return self._act(request, request.POST.getlist("job"))
        if sought := request.GET.get("q", "").strip():
            if found := _find(id=sought) or _find(name=sought):
                name = f"{self.admin_site.name}:stowq_admin_job_change"
                return HttpResponseRedirect(reverse(name, args=[quote(found[1].id)]))
            self.message_user(request, "No job has this id or name.", messages.WARNING)
        return super().list_view(request)

    def rows(self, request: HttpRequest, backend: Backend) -> dict[str, Any]:
        app = backend.app
        chosen: dict[str, Any] = {name: request.GET.get(name) or None for name in _FILTERS}
        try:
            jobs = app.jobs(**chosen, limit=_PAGE + 1)
        except (NotFound, ValueError) as error:
            self.message_user(request, str(error), messages.ERROR)
            jobs = []
        stats = app.stats()
        choices = {"state": STATES, "task": stats.tasks, "queue": stats.queues}
        return {
            "jobs": jobs[:_PAGE],
            "last": jobs[_PAGE - 1].id if len(jobs) > _PAGE else None,
            "filters": [(name, chosen[name], list(values)) for name, values in choices.items()],
            "tenant": chosen["tenant"],
            "has_workers": bool(app.workers()),
        }

    def job_view(self, request: HttpRequest, quoted: str) -> HttpResponse:
        if request.method == "POST":
            return self._act(request, [unquote(quoted)])
        if found := _find(id=unquote(quoted)):
            with suppress(NotFound):  # It may expire between any two looks.
                return self.render(request, "job", "Job", **_describe(*found))
        raise Http404("There is no such job, or its result has expired")

    def _act(self, request: HttpRequest, job_ids: list[str]) -> HttpResponse:
        if not self.has_change_permission(request):
            raise PermissionDenied
        if (name := request.POST.get("action")) not in _ACTIONS:
            raise BadRequest(f"action must be one of {', '.join(_ACTIONS)}")
        (act, done, needed), count = _ACTIONS[name], 0
        for _, job in filter(None, (_find(id=each) for each in job_ids)):
            with suppress(NotFound):
                if act(job):
                    self.log_change(request, self.model(id=job.id), f"{done}.")
                    count += 1
        if count:
            self.message_user(request, f"{done} {counted(count, 'job')}.", messages.SUCCESS)
        if left := len(job_ids) - count:
            text = f"Skipped {counted(left, 'job')}: a job must be {needed} to be {done.lower()}."
            self.message_user(request, text, messages.WARNING)
        elif not job_ids:
            self.message_user(request, "Select some jobs first.", messages.WARNING)
        return HttpResponseRedirect(request.get_full_path())


def _find(**given: str) -> tuple[Backend, Job[Any]] | None:
    """An id is signed by its store, so only one back end can know it."""
    for backend in backends().values():
        with suppress(NotFound, ValueError):
            return backend, backend.app.job(**given)
    return None


def _describe(backend: Backend, job: Job[Any]) -> dict[str, Any]:
    info, store = job.info(), backend.app.registry.store
    place = store.parse_id(job.id)
    facts = {
        "job": info,
        "arguments": info.arguments,
        "is_waiting": info.state in WAITING,
        "steps": store.steps(*place),
        "graph": store.graph(*place, limit=_PAGE),
    }
    if info.state == "succeeded":
        try:
            result = backend.get_result(job.id)
            facts["arguments"] = {"args": result.args, "kwargs": result.kwargs}
            facts["result"] = repr(result.return_value)
        except _api.exceptions.TaskResultDoesNotExist:  # It is of one of stowq's own tasks.
            with suppress(DecodeError):
                facts["result"] = repr(job.result(0))
    return facts
