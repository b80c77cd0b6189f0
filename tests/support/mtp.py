"""An MTP head made of transformers' layers, which themselves skip the `mtp.*` tensors."""

import copy

import torch
from torch import nn

from tests.support import tiny


class Head(nn.Module):
    def __init__(self, text_model):
        super().__init__()
        config, size = copy.deepcopy(text_model.config), text_model.config.hidden_size
        config.layer_types, norm = ["full_attention"], type(text_model.norm)
        self.fc = nn.Linear(2 * size, size, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            norm(size, config.rms_norm_eps) for _ in range(3)
        )
        self.layers = nn.ModuleList([type(text_model.layers[0])(config, 0)])
        self.rotary = text_model.rotary_emb
        tiny.randomised(self, seed=4)

    def tensors(self):
        return {f"mtp.{name}": tensor for name, tensor in self.state_dict().items()}

    def forward(self, next_embeddings, states, positions):
        rows = self.fc(torch.cat([self.pre_fc_norm_embedding(next_embeddings), self.pre_fc_norm_hidden(states)], -1))
        mask = torch.full((len(rows), len(rows)), -torch.inf).triu(1)[None, None]
        rotation = self.rotary(rows, positions[:, None])
        return self.norm(self.layers[0](rows[None], position_embeddings=rotation, attention_mask=mask))[0]


def save_with_head(folder):
    """A hybrid with experts."""
    model = tiny.hybrid()
    return tiny.edited_copy(
        tiny.save_target(folder / "plain", model), folder / "whole", tensors=Head(model.model).tensors()
    )


@torch.no_grad()
def draft_logits(head, target, inputs, drafted, positions):
    """`inputs` end with the anchor. `positions` is [3, tokens], for the known tokens and the drafted ones."""
    hidden = target(**inputs, output_hidden_states=True, use_cache=False).hidden_states
    embeddings, states, logits = hidden[0][0, 1:], hidden[-1][0, :-1], []
    for token in drafted:
        state = head(embeddings, states, positions[:, : len(states)])[-1:]
        logits.append(target.lm_head(state))
        embeddings = torch.cat([embeddings, target.get_input_embeddings()(torch.tensor([token]))])
        states = torch.cat([states, state])
    return torch.cat(logits)
