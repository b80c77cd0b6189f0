"""`generate` at work: many prompts in one batch, and their replies written in the prompts' order."""

import json
from collections import deque
from collections.abc import Callable, Sequence

import typer

from foredraft.cli import signals, terminal
from foredraft.core.errors import ReplyError
from foredraft.core.request import SamplingParams
from foredraft.engine.core import Engine
from foredraft.prompts import Prompt
from foredraft.server.records import RecordPreparer
from foredraft.tasks.answers import Answer
from foredraft.tasks.options import ReplyOptions


class Answering:
    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        options: ReplyOptions,
        *,
        raw: bool,
        as_json: bool,
        headed: bool,
    ) -> None:
        """Refuses a bad prompt before any is answered."""
        preparer = RecordPreparer(engine, params, raw=raw, options=options)
        self._engine = engine
        self._unsent = deque((prompt, preparer.answering(prompt)) for prompt in prompts)
        self._unwritten = deque[tuple[Prompt, Answer]]()
        self._as_json = as_json
        self._headed = headed
        self._options = options
        self._is_parted = bool(options.output_format or options.toolbox)  # a program reads it, and wants no reasoning
        self._begun: Answer | None = None  # the one whose text is being streamed
        self._has_failed = False

    def run(self) -> None:
        """However it ends, no finished reply is lost for waiting behind an unfinished one."""
        with signals.deferred() as stop_if_asked:
            while self._unsent or self._unwritten:
                try:
                    self._fill(stop_if_asked)
                    stop_if_asked()
                    self._engine.step()
                except BaseException:
                    self._write_finished()
                    raise
                self._write_in_order()
        if self._has_failed:
            raise typer.Exit(2)

    def _fill(self, stop_if_asked: Callable[[], None]) -> None:
        """A prompt is sent, and its images are seen, only when there is room for it."""
        while self._unsent and self._engine.num_requests < self._engine.limits.max_num_seqs:
            stop_if_asked()
            prompt, submit = self._unsent.popleft()
            self._unwritten += [(prompt, answer) for answer in submit()]

    def _write_in_order(self) -> None:
        while self._unwritten and self._unwritten[0][1].reply.finish_reason:
            self._write_whole(*self._unwritten.popleft())
        if self._unwritten and not self._as_json:
            self._write_text(*self._unwritten[0])

    def _write_finished(self) -> None:
        for prompt, answer in self._unwritten:
            if answer.reply.finish_reason:
                self._write_whole(prompt, answer)
            elif answer is self._begun:
                terminal.write("\n")
                terminal.note("[unfinished]")

    def _write_whole(self, prompt: Prompt, answer: Answer) -> None:
        if not self._as_json:
            self._write_text(prompt, answer)
        try:
            self._write_end(answer, prompt.id)
        except ReplyError as error:
            terminal.report_error(f"{prompt.origin}: {error}" if prompt.origin else str(error))
            self._has_failed = True

    def _write_end(self, answer: Answer, id: str | int) -> None:
        try:
            completion = answer.completion(id)
        except ReplyError:
            terminal.write("" if self._as_json else "\n")
            raise
        if self._as_json:
            terminal.write(json.dumps(completion.as_json()) + "\n")
        else:
            calls = [json.dumps(call) for call in completion.tool_calls if self._is_parted]
            terminal.write("\n".join([""] * bool(completion.content) + calls) + "\n")
            terminal.note_speed(completion)
        if self._options.output_format and answer.is_json:
            completion.parsed  # noqa: B018 (it raises for a reply that was cut off)

    def _write_text(self, prompt: Prompt, answer: Answer) -> None:
        if answer is not self._begun and self._headed:
            terminal.write(f"### {prompt.id}\n")
        self._begun = answer
        if delta := answer.delta():
            terminal.write(delta.content if self._is_parted else delta.text)
