"""The Django app, which only brings the management command."""

from django.apps import AppConfig

from stowq._os.fork import load


class StowqConfig(AppConfig):
    name = "stowq.contrib.django"
    label = "stowq"

    def ready(self) -> None:
        # The tasks package registers its checks only if it is in INSTALLED_APPS itself.
        load(load("stowq.contrib.django._api").PACKAGE + ".checks")
