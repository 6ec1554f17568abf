"""The Django app. It is not `stowq.contrib.django.admin`, which the admin would load unasked."""

from django.apps import AppConfig


class StowqAdminConfig(AppConfig):
    name = "stowq.contrib.django_admin"
    label = "stowq_admin"
    verbose_name = "Background tasks"
