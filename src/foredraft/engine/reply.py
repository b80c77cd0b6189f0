"""A reply in the making: where it ends, and what it cost."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from foredraft.chat.formats.think_tags import THINK_TAGS
from foredraft.chat.thinking import Thinking, Thought
from foredraft.core.batch import Draft
from foredraft.core.request import Completion, Delta, FinishReason
from foredraft.core.sequence import Request
from foredraft.drafters.prediction import Prediction
from foredraft.engine.text import ReplyText
from foredraft.sampling.draw import Rules
from foredraft.sampling.guide import Guide
from foredraft.sampling.logprobs import Logprobs


@dataclass(frozen=True, kw_only=True)
class Extras:
    """What a request can ask for beyond `SamplingParams`."""

    thinking: Thinking = Thinking.OVER  # at the reply's start
    thought: Thought = THINK_TAGS
    guide: Guide | None = None
    prediction: Sequence[int] = ()
    quotable: Sequence[int] = ()  # text of the prompt as the reply would have to spell it, for the drafters
    num_logprobs: int | None = None  # alternatives to report beside each token's own
    prompt_logprobs: bool = False
    shown_tokens: Collection[int] = ()  # special ones that stay in the text


NO_EXTRAS = Extras()


@dataclass(frozen=True, slots=True)
class StepRecord:
    """What a reply's latest step did."""

    draft: Draft
    accepted_nodes: Sequence[int]
    accepted_text: str
    own_text: str


class Reply:
    def __init__(self, request: Request, text: ReplyText, rules: Rules, extras: Extras) -> None:
        self.extras = extras
        self.prediction = Prediction(extras.prediction) if extras.prediction else None
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []  # from the prompt's second token on
        self.cached_tokens = 0
        self.last_step: StepRecord | None = None
        self.request = request
        self.text = text
        self.rules = rules
        self.finish_reason: FinishReason | None = None
        self.steps = 0
        self.drafted: Counter[int] = Counter()  # by draft position, from 1: the steps whose draft reached it
        self.accepted: Counter[int] = Counter()  # and the steps that kept the token there
        self.started_at: float | None = None
        self._first_token_at = self._last_token_at = 0.0
        self._num_tokens_streamed = self._num_characters_streamed = 0

    @property
    def token_ids(self) -> list[int]:
        return self.request.tokens[self.request.num_prompt_tokens :]

    def extend(self, tokens: Sequence[int], draft: Draft, nodes: Sequence[int], now: float) -> int:
        """Add a step's tokens, the accepted draft and then the target's own, until one ends the reply.

        Returns how many were kept.
        """
        self._last_token_at = now
        if self.request.decoding:
            self.steps += 1
        else:
            self._first_token_at = self._last_token_at
        lengths = [len(self.text.text)]  # before the step, and after each token
        while len(lengths) <= len(tokens) and self.finish_reason is None:
            self._add(tokens[len(lengths) - 1])
            lengths.append(len(self.text.text))
        num_kept = len(lengths) - 1
        num_accepted, text = min(num_kept, len(tokens) - 1), self.text.text
        self.last_step = StepRecord(
            draft, nodes[:num_accepted], text[lengths[0] : lengths[num_accepted]], text[lengths[num_accepted] :]
        )
        if draft.tokens:
            self.drafted.update(range(1, draft.depth + 1))
            self.accepted.update(range(1, num_accepted + 1))
        return num_kept

    def take_delta(self) -> Delta:
        """What is new since the last call."""
        end = len(self.text.text) if self.finish_reason else self.text.settled_length
        text = self.text.text[self._num_characters_streamed : end]
        token_ids = self.request.tokens[self.request.num_prompt_tokens + self._num_tokens_streamed :]
        self._num_characters_streamed += len(text)
        self._num_tokens_streamed += len(token_ids)
        return Delta(text=text, token_ids=token_ids, completion=self.completion(0) if self.finish_reason else None)

    def completion(self, id: str | int) -> Completion:
        if self.finish_reason is None or self.started_at is None:
            raise RuntimeError("the reply is not finished")
        token_ids = self.token_ids
        return Completion(
            id=id,
            text=self.text.text,
            token_ids=token_ids,
            finish_reason=self.finish_reason,
            prompt_tokens=self.request.num_prompt_tokens,
            steps=self.steps,
            accept_length=(len(token_ids) - 1) / self.steps if self.steps else 1.0,
            first_token_seconds=self.request.timeline.tower_seconds + self._first_token_at - self.started_at,
            decode_seconds=self._last_token_at - self._first_token_at,
            cached_tokens=self.cached_tokens,
        )

    def _add(self, token: int) -> None:
        self.request.tokens.append(token)
        ends = token in self.rules.end_tokens
        if not ends:
            num_tokens = len(self.request.tokens) - self.request.num_prompt_tokens
            self.text.add(token, may_stop=num_tokens > self.rules.params.min_tokens)
        if ends or self.text.stopped or len(self.request.tokens) == self.request.max_length:
            self.text.flush()
            self.finish_reason = "stop" if ends or self.text.stopped else "length"
