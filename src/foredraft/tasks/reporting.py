"""What a reply has gained, in plain values."""

from collections.abc import Sequence

from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.engine.reply import Reply
from foredraft.sampling.guide import Lexicon
from foredraft.sampling.logprobs import Logprobs
from foredraft.tasks.outputs import Output, Scored, Step


class Reporter:
    def __init__(self, tokenizer: Tokenizer, lexicon: Lexicon | None) -> None:
        self._tokenizer = tokenizer
        self._token_bytes = lexicon.token_bytes if lexicon else []
        self._hidden = set(tokenizer.special_tokens.values())

    def output(self, reply: Reply, index: int) -> Output | None:
        delta, step, request = reply.take_delta(), reply.last_step, reply.request
        if not delta.token_ids or step is None:
            return None
        prompt_logprobs = []
        if reply.extras.prompt_logprobs and not reply.steps:
            first, *others = request.tokens[: request.num_prompt_tokens]
            opening = Scored(self._token_bytes[first], None, shown=first not in self._hidden)
            prompt_logprobs = [opening, *self._scored(others, reply.prompt_logprobs)]
        draft, nodes = step.draft, step.accepted_nodes
        rejected = self._tokenizer.decode(draft.first_branch(*nodes[-1:])).replace("\ufffd", "")  # half characters
        sizes = len(draft.tokens), len(nodes), bool(draft.predicted)
        predicted = len(draft.predicted), sum(node in draft.predicted for node in nodes)
        return Output(
            index=index,
            text=delta.text,
            token_ids=delta.token_ids,
            logprobs=self._scored(delta.token_ids, reply.logprobs[-len(delta.token_ids) :]),
            prompt_logprobs=prompt_logprobs,
            step=Step(*sizes, step.accepted_text, step.own_text, rejected, draft.depth, *predicted),
            cached_tokens=min(reply.cached_tokens, request.num_prompt_tokens),
            reasoning_tokens=reply.rules.guide.num_thinking_tokens if reply.rules.guide else 0,
            finish_reason=reply.finish_reason,
            stop=reply.text.stop,
        )

    def _scored(self, tokens: Sequence[int], logprobs: Sequence[Logprobs]) -> list[Scored]:
        spelled = self._token_bytes
        return [
            Scored(
                spelled[token], chosen, [Scored(spelled[id], value) for id, value in best], token not in self._hidden
            )
            for token, (chosen, best) in zip(tokens, logprobs, strict=False)
        ]
