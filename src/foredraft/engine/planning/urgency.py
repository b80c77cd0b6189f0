"""What an accepted guess is worth in a batch that nobody waits to join.

Such a batch lasts until its slowest request ends. One that ends early spares only its own rows, which cost little.
"""

from collections.abc import Sequence

from foredraft.core.sequence import Request

# They were chosen on replies to training prompts, replayed against the costs of several machines.
_WASTED_SHARE = 0.4  # of the tokens that drafts gain in a large batch
_SHARPNESS = 4  # the chance of ending last is taken to grow with this power of the steps that are left
_LEAST_URGENCY = 0.1
_USUAL_TOKENS_LEFT = 128  # where the reply's limit is further off than its end is likely to be
_PRIOR_STEPS, _PRIOR_TOKENS = 8, 10


def steps_left(request: Request, num_steps: int) -> float:
    """At its pace so far."""
    num_tokens = len(request.tokens)
    pace = (num_tokens - request.num_prompt_tokens + _PRIOR_TOKENS) / (num_steps + _PRIOR_STEPS)
    return min(request.max_length - num_tokens, _USUAL_TOKENS_LEFT) / pace


def mean_worth(num_requests: int) -> float:
    """Against a token of plain decoding."""
    return 1 - _WASTED_SHARE * (1 - 1 / num_requests)


def worths(steps: Sequence[float]) -> list[float]:
    """For requests with so many steps left."""
    weights = [each**_SHARPNESS for each in steps]
    scale = (1 - _LEAST_URGENCY) * len(weights) / sum(weights)
    mean = mean_worth(len(weights))
    return [mean * (_LEAST_URGENCY + scale * weight) for weight in weights]
