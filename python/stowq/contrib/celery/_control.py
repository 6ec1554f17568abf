"""`app.control`, whose `revoke` also reaches the tasks that wait in the directory."""

from typing import Any

from celery.app import control
from celery.utils.functional import maybe_list


class Control(control.Control):
    """Workers keep a revocation in memory for some hours, and a stored delay can outlast that."""

    def broadcast(
        self,
        command: str,
        arguments: dict[str, Any] | None = None,
        destination: Any = None,
        connection: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if command in ("revoke", "terminate"):
            task_ids = list(maybe_list({**(arguments or {}), **kwargs}.get("task_id")) or [])
            with self.app.connection_or_acquire(connection) as used:
                if used.transport.driver_type == "stowq":
                    used.transport.broker.revoke(task_ids)
        return super().broadcast(command, arguments, destination, connection, *args, **kwargs)
