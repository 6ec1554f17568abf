"""Registers the pages with Django's default admin site."""

from django.contrib import admin

from stowq.contrib.django_admin import models
from stowq.contrib.django_admin._jobs import JobPages
from stowq.contrib.django_admin._lists import SchedulePage, TaskPage, WorkerPage


def register(site: admin.AdminSite) -> None:
    """Add the pages to an `AdminSite` of your own. The default site has them already."""
    site.register(models.Job, JobPages)
    site.register(models.Task, TaskPage)
    site.register(models.Worker, WorkerPage)
    site.register(models.Schedule, SchedulePage)


register(admin.site)
