"""What can be checked of the unit and the image without systemd or Docker."""

import configparser
import json
import re
import shlex
from pathlib import Path

from foredraft.server.settings import ServerConfig

DEPLOY = Path(__file__).parents[1] / "deploy"


def test_the_unit_stays_local_and_outwaits_a_drain():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "foredraft.service")
    assert shlex.split(unit["Service"]["ExecStart"])[1:] == ["serve", "$FOREDRAFT_ARGUMENTS"]
    assert "FOREDRAFT_ARGUMENTS" not in unit["Service"]["Environment"]
    assert int(unit["Service"]["TimeoutStopSec"]) > ServerConfig().drain_seconds


def test_the_image_does_not_serve_without_a_key(foredraft, monkeypatch):
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    _, *arguments = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1])
    monkeypatch.setenv("FOREDRAFT_API_KEY", re.search(r'^ENV FOREDRAFT_API_KEY="(.*)"', dockerfile, re.MULTILINE)[1])
    monkeypatch.setattr("foredraft.server.run.serve", lambda *_: None)
    outcome = foredraft(*arguments)
    assert (outcome.status, "--api-key is empty" in outcome.err) == (2, True)
