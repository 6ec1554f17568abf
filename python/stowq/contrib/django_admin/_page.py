"""`Page`: what all the pages share, from the permission check to the choice of a back end."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.urls import URLPattern, path

from stowq._errors import Error
from stowq._os.waiting import stall_timeout
from stowq.contrib.django import _api
from stowq.contrib.django._backend import Backend

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = admin.ModelAdmin

# A stopped process that holds a lock must not take the site's threads, one request after another.
_STALL_SECONDS = 5


class Page(_ModelAdmin):
    """A list with none of the admin's own views, which all need a table."""

    def get_urls(self) -> list[URLPattern]:
        return [self.route("", self.list_view, "changelist")]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        can_change = "change" in self.opts.default_permissions
        return can_change and super().has_change_permission(request, obj)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def rows(self, request: HttpRequest, backend: Backend) -> dict[str, Any]:
        """What the list's template shows."""
        raise NotImplementedError

    def list_view(self, request: HttpRequest) -> HttpResponse:
        known = backends()
        alias = request.GET.get("backend") or next(iter(known), "")
        if alias not in known:
            raise Http404("TASKS has no such back end of stowq's")
        name = str(self.opts.verbose_name_plural)
        rows = self.rows(request, known[alias])
        return self.render(request, name, name.title(), backend=alias, backends=known, **rows)

    def route(self, pattern: str, view: Callable[..., HttpResponse], name: str) -> URLPattern:
        def guarded(request: HttpRequest, **parts: str) -> HttpResponse:
            if not self.has_view_permission(request):
                raise PermissionDenied
            try:
                with stall_timeout(_STALL_SECONDS):
                    return view(request, **parts)
            except (Error, OSError) as error:
                response = self.render(request, "page", "The jobs cannot be reached", error=error)
                response.status_code = 503
                return response

        # `admin_view` lets in only staff, checks the CSRF token, and forbids caching.
        name = f"{self.opts.app_label}_{self.opts.model_name}_{name}"
        return path(pattern, self.admin_site.admin_view(guarded), name=name)

    def render(self, request: HttpRequest, template: str, title: str, **facts: Any) -> HttpResponse:
        request.current_app = self.admin_site.name
        context = self.admin_site.each_context(request) | {"title": title, "opts": self.opts}
        context["can_change"] = self.has_change_permission(request)
        return TemplateResponse(request, f"stowq_admin/{template}.html", context | facts)


def backends() -> dict[str, Backend]:
    """Those of `TASKS` that are stowq's, by alias."""
    every = _api.tasks.task_backends
    return {alias: every[alias] for alias in every if isinstance(every[alias], Backend)}
