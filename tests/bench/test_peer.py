from types import SimpleNamespace

import pytest

from foredraft.bench.peer import PeerRace
from foredraft.bench.results import Timing
from foredraft.core.request import SamplingParams
from foredraft.prompts import Prompt


def server_saying(text):
    return SimpleNamespace(url="", time=lambda prompt, params, raw: Timing(text, 3, 0.1, 0.1))


@pytest.mark.parametrize(("peers_text", "share"), [("\nif a:\n  b\n", 1), ("if a:\nb", 0)])
def test_texts_are_equal_whatever_blank_lines_a_server_leaves_around_them(peers_text, share):
    race = PeerRace(server_saying("if a:\n  b"), [server_saying(peers_text)], raw=False)
    result = race.run("one", [(Prompt.of_text(0, "Write."), SamplingParams())], 1, lambda done: None)
    assert result.equal_text_share == share
