"""Verification by equality: a drafted token stands only if it is the token that the target chose."""

from collections.abc import Sequence

from foredraft.batch import CONTEXT, Draft


def accepted_path(draft: Draft, choices: Sequence[int]) -> list[int]:
    """The rows that plain decoding would have read, in order. The choice at each of them is a token of the reply.

    Row 0 is the anchor and row i + 1 is the draft's node i; `choices` has the target's next token for each row.
    """
    path, last_node = [0], CONTEXT
    for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
        if parent == last_node and token == choices[path[-1]]:
            path.append(node + 1)
            last_node = node
    return path
