"""`ResultBackend`: results among the directory's values."""

import os
from typing import Any

import dramatiq
from dramatiq import results
from dramatiq.results.backend import DEFAULT_TIMEOUT

from stowq import Durability
from stowq.contrib._broker.directory import BrokerDirectory
from stowq.contrib.dramatiq._aftermath import noting_failure


class ResultBackend(results.ResultBackend):
    """Keeps Dramatiq's results in the directory `path`, each on disk before its message's ack.

    Args:
        path: The broker's directory, or one of its own. It raises what `Broker` does.
        namespace: A prefix for the keys.
        encoder: How results become bytes. By default, as Dramatiq's messages do.
        use_namespace_prefix_keys: Whether keys are left readable, not hashed.
        durability: What a stored result outlives: "disk" a power cut, "process" a crash.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        namespace: str = "dramatiq-results",
        encoder: dramatiq.Encoder | None = None,
        use_namespace_prefix_keys: bool = False,
        durability: Durability = "disk",
    ) -> None:
        super().__init__(namespace=namespace, encoder=encoder)
        self.use_namespace_prefix_keys = use_namespace_prefix_keys
        self._directory = BrokerDirectory(path, "dramatiq", durability=durability)
        self._values = self._directory.values
        self._values.prepare()

    def get_result(self, message: Any, *, block: bool = False, timeout: int | None = None) -> Any:
        """The message's result. With `block`, wait for it for `timeout` ms, or ten seconds.

        Raises:
            ResultMissing: There is none, or it has expired.
            ResultTimeout: With `block`, none came in time.
            ResultFailure: The actor failed for good.
        """
        key = self.build_message_key(message)
        milliseconds = 0 if not block else DEFAULT_TIMEOUT if timeout is None else max(timeout, 0)
        if not (found := self._values.wait([key], milliseconds / 1000)):
            raise (results.ResultTimeout if block else results.ResultMissing)(message)
        return self.unwrap_result(self.encoder.decode(found[key]))  # type: ignore[no-untyped-call]

    def close(self) -> None:
        """Close the files. A later call opens them again."""
        self._directory.close()

    def _store(self, message_key: str, result: Any, ttl: int) -> None:
        with noting_failure():
            self._values.set(message_key, self.encoder.encode(result), ttl / 1000)
