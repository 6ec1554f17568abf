from contextlib import ExitStack

import pytest

from faults.layers import LAYERS
from rig import users
from rig.disks import Ext4
from rig.sizes import FULL


def pytest_collection_modifyitems(items):
    for item in items:
        if FULL and "scaled" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(3600))


@pytest.fixture
def scaled():
    """Chooses between a quick size and the one for STOWQ_FULL=1."""
    return lambda quick, full: full if FULL else quick


@pytest.fixture
def path(tmp_path):
    return tmp_path / "queue"


@pytest.fixture
def disk(tmp_path):
    with Ext4(tmp_path, 32 << 20) as mounted:
        yield mounted


@pytest.fixture(params=LAYERS)
def new_layer(request):
    """Makes a driver on a path, for each layer in turn. Ask for it after the path's fixture."""
    with ExitStack() as stack:

        def make(path):
            notes = stack.enter_context(users.folder(mode=0o755))
            return stack.enter_context(LAYERS[request.param](path, notes))

        yield make
