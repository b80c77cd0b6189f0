"""Replies in the engine's own process, read as the server's front reads them."""

from dataclasses import replace
from typing import Any

from foredraft.core.errors import ReplyError
from foredraft.core.request import Completion, Delta
from foredraft.engine.core import Engine
from foredraft.engine.reply import Reply
from foredraft.tasks.events import Arguments, CallBegun, Narrator, Progress, Text, logprob_entry
from foredraft.tasks.preparation import Prepared, Preparer
from foredraft.tasks.reporting import Reporter
from foredraft.tasks.task import Generate


class Answer:
    """One choice of a task. It does not hold the engine, so a suspended stream keeps no weights alive."""

    def __init__(self, task: Generate, reply: Reply, index: int, reporter: Reporter, narrator: Narrator) -> None:
        self.task = task
        self.reply = reply
        self._index = index
        self._reporter = reporter
        self._narrator = narrator
        self._texts: list[Text] = []
        self._calls: list[dict[str, Any]] = []
        self._logprobs: list[dict[str, Any]] = []

    @property
    def is_json(self) -> bool:
        """Whether a schema holds its content. A reply that calls a tool instead has none."""
        return self.task.output_format is not None and self.task.output_format.kind == "json" and not self._calls

    def progress(self) -> Progress | None:
        """What is new since the last call."""
        if (output := self._reporter.output(self.reply, self._index)) is None:
            return None
        events = self._narrator.events(output)
        for event in events:
            match event:
                case Text():
                    self._texts.append(event)
                case CallBegun(id, name):
                    self._calls.append({"id": id, "type": "function", "function": {"name": name, "arguments": ""}})
                case Arguments(text):
                    self._calls[-1]["function"]["arguments"] += text
        self._logprobs += map(logprob_entry, output.logprobs)
        return Progress(events, output)

    def delta(self) -> Delta | None:
        """The same, as a caller of `LLM.stream` gets it, but without the completion."""
        num_texts, num_logprobs = len(self._texts), len(self._logprobs)
        if (progress := self.progress()) is None:
            return None
        output = progress.output
        return Delta(text=output.text, token_ids=output.token_ids, **self._parts_after(num_texts, num_logprobs))

    def completion(self, id: str | int) -> Completion:
        if (guide := self.reply.rules.guide) and guide.error:
            raise ReplyError(f"the grammar is too complex ({guide.error}); simplify it")
        self.progress()
        schema_class = self.task.output_format.schema_class if self.task.output_format else None
        parts = self._parts_after(0, 0)
        return replace(self.reply.completion(id), **parts, tool_calls=self._calls, schema_class=schema_class)

    def _parts_after(self, num_texts: int, num_logprobs: int) -> dict[str, Any]:
        texts = self._texts[num_texts:]
        parts = {kind: "".join(each.text for each in texts if each.kind == kind) for kind in ("content", "reasoning")}
        return {**parts, "logprobs": None if self.task.num_logprobs is None else self._logprobs[num_logprobs:]}


class Desk:
    """Takes the tasks of a caller who steps the engine itself."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.preparer = Preparer(engine, counts_thinking=False)

    def submit(self, task: Generate, prepared: Prepared) -> list[Answer]:
        lexicon = None if task.num_logprobs is None else self.preparer.lexicon
        reporter = Reporter(self._engine.tokenizer, lexicon)
        answers = []
        for index, submission in enumerate(prepared.submissions):
            narrator = Narrator.of(task, prepared.accepted, whole_calls=True)
            reply = self._engine.submit(*submission, cache_salt=task.cache_salt)
            answers.append(Answer(task, reply, index, reporter, narrator))
        return answers
