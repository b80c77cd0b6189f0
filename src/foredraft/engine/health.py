"""Verification hides a broken drafter, so the engine watches its accept length."""

import logging

_log = logging.getLogger(__name__)

POOR_ACCEPT_LENGTH = 1.1

_MIN_STEPS = 64
_MIN_STEPS_WITHOUT_HIT = 24  # a planner seldom asks such a drafter again
_MAX_TEMPERATURE = 1.0  # above it, even a good drafter is seldom right


class DraftHealth:
    def __init__(self) -> None:
        self._num_steps = self._num_tokens = 0
        self._warned = False

    def record(self, num_tokens: int, temperature: float) -> None:
        """Count a step that carried a draft."""
        if self._warned or temperature > _MAX_TEMPERATURE:
            return
        self._num_steps += 1
        self._num_tokens += num_tokens
        min_steps = _MIN_STEPS if self._num_tokens > self._num_steps else _MIN_STEPS_WITHOUT_HIT
        if self._num_steps >= min_steps and self._num_tokens < POOR_ACCEPT_LENGTH * self._num_steps:
            self._warned = True
            _log.warning(
                "the accept length is %.2f over %d drafted steps, so this drafter gains nothing on the text so far; "
                "`foredraft doctor` with the same model and drafter tells a faulty one from one that knows other text",
                self._num_tokens / self._num_steps,
                self._num_steps,
            )
