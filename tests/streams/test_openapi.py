"""schemathesis on the OpenAPI document. Each address that it invents is replaced by the test's."""

import json
from contextlib import suppress

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from rig.sizes import FULL
from streams.servers import KEY, answer
from streams.workers import Group

EXAMPLES = 300 if FULL else 5
CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
schemathesis.serializer.alias("application/x-ndjson", "application/octet-stream")


def with_own_address(body, url):
    """`body` with `url` in place of any text that the server would take for an address."""
    with suppress(ValueError, TypeError):
        fields = json.loads(body)
        if isinstance(fields, dict):
            names = [n for n in ("endpointUrl", "otelEndpoint") if isinstance(fields.get(n), str)]
            if names:
                return json.dumps(fields | dict.fromkeys(names, url)).encode()
    return body


def with_short_wait(body):
    """`body` with no long poll. A wait that the server would refuse stays."""
    with suppress(ValueError, TypeError, KeyError):
        if 0.01 < (fields := json.loads(body))["waitSeconds"] <= 300:
            return json.dumps(fields | {"waitSeconds": 0.01}).encode()
    return body


class OwnAddresses(requests.Session):
    """Rewrites the very bytes that are sent, whichever way schemathesis has made them."""

    def __init__(self, url):
        super().__init__()
        self.trust_env = False
        self.sent = 0
        self._url = url

    def send(self, request, **options):
        request.body = with_short_wait(with_own_address(request.body, self._url))
        request.prepare_content_length(request.body)
        self.sent += 1
        return super().send(request, **options)


def test_invented_addresses_are_replaced():
    body = b'{"endpointUrl": "a", "otelEndpoint": "b", "timeoutMs": 1}'
    replaced = json.loads(with_own_address(body, "own"))
    assert replaced == {"endpointUrl": "own", "otelEndpoint": "own", "timeoutMs": 1}


@pytest.mark.timeout(1800)
def test_no_request_gets_a_500_or_an_answer_that_the_document_does_not_have(serve, new_receiver):
    server, receiver = serve(), new_receiver(lambda delivery: 500)
    document = answer(server.admin.get("/openapi.json"))
    schema = schemathesis.openapi.from_dict(document)
    schema.validate()
    statuses = set()
    with OwnAddresses(receiver.url) as session:
        for result in schema.get_all_operations():
            server.admin.delete("/admin/streams/known")
            stream = server.create("known")
            stream.relay(receiver, retryAttempts=1)
            position = stream.send(b"dead")
            stream.wait_for(dead=1)
            group = Group.add(stream, retryAttempts=1)
            group.settle("nack", group.receive())
            stream.send(b"ready")
            known = {"streamId": "known", "configId": 1, "position": position, "name": group.name}
            statuses |= fuzz(result.ok(), server, session, known)
    assert {200, 201, 202, 400, 404} <= statuses
    assert "Traceback" not in server.child.stderr
    print(f"\n{session.sent:,} requests")


def fuzz(operation, server, session, known):
    statuses = set()

    @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=HealthCheck)
    @given(
        st.one_of(operation.as_strategy(generation_mode=mode) for mode in GenerationMode),
        st.sampled_from([True, True, True, False]),
    )
    def call(case, use_known):
        if use_known and case.path_parameters:
            case.path_parameters = {name: known[name] for name in case.path_parameters}
        before = session.sent
        response = case.call(base_url=server.url, session=session, headers={"X-API-Key": KEY})
        assert session.sent > before
        statuses.add(response.status_code)
        case.validate_response(response, checks=CHECKS)

    call()
    return statuses
