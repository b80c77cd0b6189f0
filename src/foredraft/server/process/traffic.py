"""What the front and the engine's process say to each other, as pickles over a socket pair that only they hold.

The front sends `(job id, task)`, and `(job id, None)` to cancel.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from foredraft.server.errors import ApiError
from foredraft.tasks.outputs import Accepted, Output


@dataclass(frozen=True, kw_only=True)
class Ready:
    max_model_len: int
    max_num_seqs: int
    drafter: str | None
    draft_tokens: int | str
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    family: str = ""
    weight_bytes: int = 0
    sees: bool = False
    thinks: bool = False


@dataclass(frozen=True, kw_only=True)
class Load:
    running: int
    waiting: int
    used_pages: int
    idle_pages: int
    num_pages: int
    preemptions: int


Event = Accepted | Output | ApiError | list[int] | str
"""The engine sends `Ready`, or why it could not load. Then, again and again, `([(job id, event), ...], Load)`.

`Ready` comes again when its drafter has changed. If a rank ends, it sends that error last.
"""
