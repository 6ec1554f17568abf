"""A broker and a result back end for Celery. Importing this registers the scheme `stowq://`.

import stowq.contrib.celery
app = Celery(broker="stowq:///srv/data/celery", backend="stowq:///srv/data/celery")
"""

from stowq._errors import missing_extra
from stowq._os.fork import load

try:
    from celery import Celery, signals
    from celery.app.backends import BACKEND_ALIASES
    from kombu.transport import TRANSPORT_ALIASES
except ImportError as error:
    raise missing_extra("celery", "stowq.contrib.celery") from error

__all__: list[str] = []

TRANSPORT_ALIASES["stowq"] = f"{__name__}._transport:Transport"
BACKEND_ALIASES["stowq"] = f"{__name__}._backend:Backend"
if Celery.control_cls == "celery.app.control:Control":
    Celery.control_cls = f"{__name__}._control:Control"


def _prepare_worker(sender: object, **_: object) -> None:
    load(f"{__name__}._worker").prepare(sender)


signals.worker_init.connect(_prepare_worker)
