"""The routes that add, show, change and delete relays."""

from fastapi import APIRouter
from yarl import URL

from stowq.streams import _changes
from stowq.streams._admin.answers import Answer, RelayDetails, without_login
from stowq.streams._admin.context import TheRelay, TheStream, changed
from stowq.streams._admin.forms import HIDDEN, NewRelay, RelayChange
from stowq.streams._replies import Refusal

router = APIRouter(prefix="/admin/streams/{streamId}/relays", tags=["relays"])


class RelayId(Answer):
    config_id: int


class SigningSecret(Answer):
    signing_secret: str


@router.post("", status_code=201)
async def add_relay(stream: TheStream, form: NewRelay) -> RelayId:
    if shortage := stream.view.allowance.shortage(relays=1):
        raise Refusal(503, shortage)
    fields = form.everything() | {
        "endpointUrl": _revealed_url(form.endpoint_url, None),
        "headers": _revealed(form.headers, {}),
    }
    relay = await changed(stream.view, _changes.add_relay, stream.id, fields)
    return RelayId(config_id=relay.config_id)


@router.get("")
async def list_relays(stream: TheStream) -> list[RelayDetails]:
    return [RelayDetails.of(relay) for relay in stream.settings.relays.values()]


@router.get("/{configId}")
async def show_relay(relay: TheRelay) -> RelayDetails:
    return RelayDetails.of(relay)


@router.get("/{configId}/secret")
async def show_signing_secret(relay: TheRelay) -> SigningSecret:
    """The secret with which the endpoint verifies deliveries. No other route shows it."""
    return SigningSecret(signing_secret=relay.signing_secret)


@router.patch("/{configId}")
async def change_relay(stream: TheStream, relay: TheRelay, form: RelayChange) -> RelayDetails:
    """A value that is sent back hidden, as it was shown, stays as it is."""
    fields = form.given()
    if "headers" in fields:
        fields["headers"] = _revealed(form.headers, relay.headers)
    if "endpointUrl" in fields:
        fields["endpointUrl"] = _revealed_url(form.endpoint_url, relay.endpoint_url)
    return RelayDetails.of(
        await changed(stream.view, _changes.change_relay, stream.id, relay.config_id, fields)
    )


@router.delete("/{configId}")
async def delete_relay(stream: TheStream, relay: TheRelay) -> RelayId:
    """Delete the relay with its progress and its dead letters."""
    await changed(stream.view, _changes.delete_relay, stream.id, relay.config_id)
    return RelayId(config_id=relay.config_id)


def _revealed_url(given: str, stored: str | None) -> str:
    if stored is not None and given == without_login(stored):
        return stored
    if URL(given).user == HIDDEN:
        raise Refusal(400, f"endpointUrl: {HIDDEN} only stands for a login; send the login")
    return given


def _revealed(given: dict[str, str], stored: dict[str, str]) -> dict[str, str]:
    known = {name.lower(): value for name, value in stored.items()}
    for name, value in given.items():
        if value == HIDDEN and name.lower() not in known:
            raise Refusal(400, f"headers.{name}: {HIDDEN} only stands for a value; send the value")
    return {
        name: known[name.lower()] if value == HIDDEN else value for name, value in given.items()
    }
