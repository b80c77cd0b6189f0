"""The calibration text, and how the tokens of two vocabularies line up on it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foredraft.chat.conversation import Dialogue
from foredraft.chat.options import SWITCHES, ChatOptions
from foredraft.chat.thinking import Thinking
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.core.errors import CheckpointError, PromptError

FOLDER = Path(__file__).parent / "calibration"
NO_PLACE = -1


@dataclass(frozen=True)
class Passage:
    prompt: str
    reply: str
    thinks: bool  # whether the reply is a thought

    def encode(self, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
        """The tokens up to the reply, as the model would be asked, and those of the reply."""
        template = tokenizer.template
        options = ChatOptions(variables={SWITCHES[0]: self.thinks})
        try:
            asked = tokenizer.render(Dialogue.of([{"role": "user", "content": self.prompt}]), options)
            thought = template.format.thought
            if self.thinks and can_think(tokenizer) and thought.after_prompt(asked) is Thinking.POSSIBLE:
                asked += thought.opening + thought.padding
            prompt = tokenizer.encode(asked, templated=True)
        except (CheckpointError, PromptError):  # it has no chat template, or one that wants more than a user's turn
            prompt = tokenizer.encode(f"Question: {self.prompt}\nAnswer:\n")
        return prompt, tokenizer.encode(self.reply, templated=True)

    def places(self, tokenizer: Tokenizer, tokens: Sequence[int], num_prompt_tokens: int) -> list[int]:
        """Where each token ends, counted in characters through the prompt and the reply, whatever the template.

        Of the template's own tokens only two have a place, as every template has their like: the sequence's first,
        at 0, and the last before the reply, which lies between the two texts.
        """
        asked = tokens[:num_prompt_tokens]
        start = tokenizer.decode(asked).rfind(self.prompt)
        ends = [end - start for end in _ends(tokenizer, asked)]
        places = [end if start >= 0 and 0 < end <= len(self.prompt) else NO_PLACE for end in ends]
        for index in range(1, len(ends)):
            if ends[index] == ends[index - 1]:  # a special token has no text
                places[index] = NO_PLACE
        between = len(self.prompt) + 1
        places[0], places[-1] = 0, between
        return places + [between + end for end in _ends(tokenizer, tokens[num_prompt_tokens:])]


def can_think(tokenizer: Tokenizer) -> bool:
    habits = tokenizer.template.habits
    return bool(tokenizer.template.source and (habits.switches or habits.always_thinks))


def read_passages() -> list[Passage]:
    lines = (FOLDER / "passages.jsonl").read_text(encoding="utf-8").splitlines()
    return [Passage(**json.loads(line)) for line in lines]


def _ends(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[int]:
    return [len(tokenizer.decode(tokens[: count + 1])) for count in range(len(tokens))]
