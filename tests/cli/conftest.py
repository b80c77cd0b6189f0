import io
import sys
from typing import NamedTuple

import pytest

from foredraft.cli import run


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def foredraft(capsys, monkeypatch):
    def call(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()), encoding="utf-8"))
        capsys.readouterr()
        return Outcome(run([str(argument) for argument in arguments]), *capsys.readouterr())

    return call


@pytest.fixture
def pair(tiny_llama, tiny_drafter):
    return ["--model", tiny_llama, "--drafter", tiny_drafter]
