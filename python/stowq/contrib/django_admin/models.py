"""Models with no tables. The admin lists models, and Django's permissions belong to models."""

from typing import Any

from django.db import models


class _NoRows(models.Manager[Any]):
    """Code that reads every model, such as `dumpdata`, must not ask for a table."""

    def get_queryset(self) -> models.QuerySet[Any]:
        return super().get_queryset().none()


class _Tableless(models.Model):
    id: "models.CharField[str, str]" = models.CharField(primary_key=True, max_length=200)
    objects = _NoRows()

    class Meta:
        abstract = True
        managed = False
        base_manager_name = "objects"
        default_permissions: tuple[str, ...] = ("view",)

    def __str__(self) -> str:
        return self.id


class Job(_Tableless):
    class Meta(_Tableless.Meta):
        default_permissions = ("view", "change")


class Task(_Tableless):
    pass


class Worker(_Tableless):
    pass


class Schedule(_Tableless):
    pass
