"""This runs on Linux, beside a Windows Python under Wine."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rig.pages import ROOT

WINE = ROOT / "target" / "platforms" / "wine"
PYTHONS = {"Linux": sys.executable, "Windows": ROOT / ".ci" / "platforms" / "on-windows"}


def run(system, *arguments, cwd=None):
    done = subprocess.run([PYTHONS[system], *arguments], capture_output=True, text=True, cwd=cwd)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("ending", ["close", "die"])
@pytest.mark.parametrize("route", [("Linux", "Windows", "Linux"), ("Windows", "Linux", "Windows")])
def test_directories_move_between_the_systems(tmp_path, route, ending):
    (place := tmp_path / "0").mkdir()
    for stop, system in enumerate(route):
        status, output = run(
            system, Path(__file__).with_name("traveller.py"), str(stop), ending, cwd=place
        )
        assert (status, output.split()) == (0, ["done"]), output
        place = shutil.copytree(place, tmp_path / str(stop + 1))
    for each in place.iterdir():
        assert run("Linux", "-m", "stowq", "verify", each)[0] == 0


def test_a_network_share_is_refused(tmp_path):
    # Wine finds \\SERVER\SHARE in this folder.
    share = WINE / "prefix" / "dosdevices" / "unc" / "stowq-test" / tmp_path.name
    share.parent.mkdir(parents=True, exist_ok=True)
    share.symlink_to(tmp_path)
    try:
        status, output = run("Windows", "-m", "stowq", "put", rf"\\stowq-test\{share.name}\q", "hi")
    finally:
        share.unlink()
    assert status == 1
    assert "a network drive" in output
