"""`Task`: Django's, with the options that stowq has for a job."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import stowq.tasks
from stowq.contrib.django import _api

# Django has `run_after`, `queue_name` and `priority` for these, and the settings have `OUTBOX`.
_TAKEN = {"self", "delay", "queue", "priority", "outbox"}
_OPTIONS = inspect.signature(stowq.tasks.Task.using).parameters.keys() - _TAKEN
_DJANGOS = inspect.signature(_api.base.Task.using).parameters.keys() - {"self"}


@dataclass(frozen=True, kw_only=True)
class Task(_api.base.Task):  # type: ignore[misc]
    """What Django's `@task` makes for a stowq back end."""

    # A result that is looked up has none, and still equals the one that `enqueue` returned.
    job_options: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def using(self, **options: Any) -> Self:
        """A copy of the task with other options. Their values are checked by `enqueue`.

        Args:
            **options: Django's, and those of `stowq.tasks.Task.using`: `key`, `tenant`, `expires`,
                `timeout`, `retry`, `headers`, `dedup_id`, `job_name`, `unique`, `debounce`, `after`
                and `when`. `after` also takes Django's results.

        Raises:
            TypeError: There is no such option.
            InvalidTask: The task has options of stowq's, and `backend` is of another kind.
        """
        if unknown := sorted(options.keys() - _OPTIONS - _DJANGOS):
            known = ", ".join(sorted(_OPTIONS | _DJANGOS))
            raise TypeError(f"using has no option {unknown[0]!r}: it takes {known}")
        own = {name: options.pop(name) for name in options.keys() & _OPTIONS}
        if isinstance(after := own.get("after"), Iterable) and not isinstance(after, str):
            own["after"] = [it.id if isinstance(it, _api.base.TaskResult) else it for it in after]
        task: Self = super().using(**options)
        if own:
            task = replace(task, job_options={**self.job_options, **own})
        if task.job_options and not issubclass(task.get_backend().task_class, Task):
            raise _api.InvalidTask(
                f"the back end {task.backend!r} is not stowq's, and would ignore "
                f"{', '.join(sorted(task.job_options))}"
            )
        return task


def job_options(task: Any) -> Mapping[str, Any]:
    """A task that was made for another back end, and moved by `using(backend=...)`, has none."""
    return task.job_options if isinstance(task, Task) else {}
