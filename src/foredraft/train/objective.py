"""The loss that a drafter learns by, and the accept length that it is judged by."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foredraft.train.examples import Example, anchors_of
from foredraft.train.recipe import Recipe
from foredraft.train.samples import Sample
from foredraft.train.student import Student


def loss(student: Student, examples: Sequence[Example], recipe: Recipe) -> Tensor:
    """Cross-entropy against a mix of the target's distribution and its choice, weighted towards early positions."""
    labels, weights, states, num_states = [], [], [], 0
    for example in examples:
        indices, last = example.label_indices, len(example.sample.tokens) - 1
        weights.append(((indices <= last) * recipe.position_decay ** torch.arange(example.draft_tokens)).flatten())
        # Blocks overlap, so the target's distribution at an index is computed once for all of them.
        distinct, places = indices.clamp(max=last).flatten().unique(return_inverse=True)
        labels.append(places + num_states)
        num_states += len(distinct)
        states.append(example.sample.states[distinct - 1, -student.spec.stack.hidden_size :].float())
    target_logits = student.logits(torch.cat(states))
    target_probs = target_logits.softmax(-1).mul_(1 - recipe.hard_label_share)
    target_probs[torch.arange(len(target_probs)), student.ops.argmax(target_logits)] += recipe.hard_label_share
    hidden = student.hidden(examples)
    losses = torch.nn.functional.cross_entropy(
        student.logits(hidden), target_probs[torch.cat(labels)], reduction="none"
    )
    weight = torch.cat(weights)
    return (losses * weight).sum() / weight.sum()


@torch.no_grad()
def accept_length(student: Student, samples: Sequence[Sample], draft_tokens: int) -> float:
    """Tokens per step if the engine decoded these replies with this drafter."""
    num_tokens = num_steps = 0
    for sample in samples:
        anchors, tokens = anchors_of(sample), sample.tokens.tolist()
        logits = student.logits(student.hidden([Example(sample, torch.tensor(anchors), draft_tokens)]))
        drafts = student.token_ids[student.ops.argmax(logits)].view(len(anchors), draft_tokens).tolist()
        anchor = anchors.start
        while anchor in anchors:
            draft, truth = drafts[anchor - anchors.start], tokens[anchor + 1 : anchor + 1 + draft_tokens]
            anchor += 1 + next((i for i, token in enumerate(truth) if token != draft[i]), len(truth))
            num_steps += 1
        num_tokens += len(anchors)
    return num_tokens / num_steps
