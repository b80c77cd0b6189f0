"""Several sources' drafts for one request, merged into one tree."""

from collections.abc import Sequence

from foredraft.core.batch import CONTEXT, Draft
from foredraft.sampling.scout import Scout

NO_DRAFT = Draft()

PREDICTION = -1
"""The source that is a request's own prediction. A drafter's source is its number."""

GRAMMAR = -2
"""The source of the tokens that a request's grammar forces."""


class Node:
    """The root stands for the anchor."""

    __slots__ = ("chance", "children", "claims", "depth", "extended_by", "kinds", "prior", "token", "verified")

    def __init__(self, token: int, depth: int) -> None:
        self.token = token
        self.depth = depth
        self.children: dict[int, Node] = {}  # by token
        self.claims: dict[int, float] = {}  # by source: the chance that it gives the token, if the parent is right
        self.extended_by: tuple[int, ...] = ()  # the sources that name a child
        self.prior = 0.0  # the claims, taken together
        self.kinds: Sequence[object] = ()  # of claim, the wider first, under which its outcome is counted
        self.chance = 1.0  # that the whole path to here is right
        self.verified = False


def merge(drafts: Sequence[Draft], predicted: Draft = NO_DRAFT, *, verified: bool = False) -> Node:
    """`drafts` are by drafter. One without chances claims to be certain."""
    root = Node(CONTEXT, 0)
    for source, draft in (*enumerate(drafts), (PREDICTION, predicted)):
        nodes: list[Node] = []
        claims = draft.chances or [1.0] * len(draft.tokens)
        for token, parent, claim in zip(draft.tokens, draft.parents, claims, strict=True):
            above = root if parent == CONTEXT else nodes[parent]
            node = above.children.get(token)
            if node is None:
                node = above.children[token] = Node(token, above.depth + 1)
            if source not in above.extended_by:
                above.extended_by += (source,)
            node.claims[source] = claim
            node.verified = verified
            nodes.append(node)
    return root


def obey(node: Node, scout: Scout, max_depth: int) -> None:
    """Cuts off what the grammar forbids below a node, and adds what it forces."""
    if node.depth >= max_depth:
        return
    if forced := scout.forced():
        child = node.children.get(forced[0]) or Node(forced[0], node.depth + 1)
        predicted = {PREDICTION: child.claims[PREDICTION]} if PREDICTION in child.claims else {}
        child.claims = {GRAMMAR: 1.0, **predicted}  # a drafter earns nothing by guessing it
        node.children = {child.token: child}
        node.extended_by = (GRAMMAR,)
    for child in list(node.children.values()):
        if scout.enter(child.token):
            obey(child, scout, max_depth)
            scout.back()
        else:
            del node.children[child.token]


def to_draft(root: Node) -> Draft:
    """The nodes marked as verified, depth first and likeliest first: the usual path then needs no move in the cache."""
    tokens: list[int] = []
    parents: list[int] = []
    predicted: list[int] = []
    waiting = [(root, CONTEXT)]
    while waiting:
        node, parent = waiting.pop()
        if node is not root:
            if PREDICTION in node.claims:
                predicted.append(len(tokens))
            tokens.append(node.token)
            parents.append(parent)
        children = [child for child in node.children.values() if child.verified]
        children.sort(key=lambda child: -child.chance)
        waiting += [(child, len(tokens) - 1) for child in reversed(children)]
    return Draft(tokens, parents, predicted=predicted)
