"""The settings with the admin, a second back end of stowq's, and one of another kind."""

import django
from settings import *  # noqa: F403
from settings import INSTALLED_APPS, TASKS

FORCE_SCRIPT_NAME = None
ROOT_URLCONF = "admin_urls"
STATIC_URL = "/static/"
USE_THOUSAND_SEPARATOR = True
INSTALLED_APPS += [
    *(f"django.contrib.{app}" for app in ("admin", "auth", "contenttypes", "messages", "sessions")),
    "stowq.contrib.django_admin",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": _PROCESSORS},
    }
]
_API = "django.tasks" if django.VERSION >= (6,) else "django_tasks"
TASKS["second"] = {**TASKS["default"], "OPTIONS": {"PATH": "second"}}
TASKS["dummy"] = {"BACKEND": f"{_API}.backends.dummy.DummyBackend"}
