"""A new drafter's shape, and the settings that train it. docs/reference/recipe.md has the comparisons."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Recipe:
    reply_share: float = 0.45  # of the time that the passages leave; the rest is for learning
    even_weights: float = 1.5e9  # of a target whose text takes as long as two passes of a fitted drafter over it
    most_text_share: float = 0.8  # of the time, for passages and replies together
    reading_share: float = 0.45  # of the time, at most, for the passages that a start is fitted on
    max_reply_tokens: int = 256
    max_length: int = 2304  # of prompt and reply
    repeat_temperature: float = 0.7  # for a prompt's second and later replies; its first is greedy

    method: str = "dspark"
    num_layers: int = 2
    attention_ratio: float = 1.0  # of the target's hidden size
    mlp_ratio: float = 1.2
    window: int = 512
    head_type: str = "rnn"
    rank: int = 128
    max_draft_vocab_size: int = 16384

    blocks_per_batch: tuple[tuple[int, int], ...] = ((7, 48), (5, 64), (3, 192), (2, 64))  # by length, longest first
    blocks_per_example: int = 64
    seconds_for_one_batch: float = 600  # of learning; a run four times as long takes two batches a step
    num_common_tokens: int = 3072  # are in every batch's softmax, and have rows of their own in the heads' tables
    num_drawn_tokens: int = 512  # the fewest that stand in for the rest of the vocabulary

    hard_label_share: float = 0.3
    position_decay: float = 0.7  # of the weight, from one slot to the next
    own_chance_share: float = 0.5  # of that decay, which the drafter's chance of the true token replaces

    matrix_rate: float = 1.5e-3
    vector_rate: float = 1e-2
    table_rate: float = 2e-2
    weight_decay: float = 0.3
    embedding_share: float = 1.0  # of the table rate, in units of a row's size, for a fitted drafter's own embedding
    head_share: float = 0.4  # and for its head
    fitted_rate_share: float = 0.4  # of the rates of matrices and vectors, where a run starts from a fit

    @property
    def max_draft_tokens(self) -> int:
        return self.blocks_per_batch[0][0]

    def batches_per_step(self, learning_seconds: float) -> int:
        return max(1, round((max(0, learning_seconds) / self.seconds_for_one_batch) ** 0.5))

    def reply_share_for_a_fit(self, target_weights: float, work: float, reading: float) -> float:
        """A fitted drafter learns as fast for any target, so a large one must write for longer to keep it fed.

        Of the `work` seconds, the passages have taken `reading`.
        """
        text_share = min(self.most_text_share, target_weights / (target_weights + self.even_weights))
        if (writing := text_share * work - reading) <= 0:
            return self.reply_share
        return max(self.reply_share, writing / (work - reading))

    def for_a_fit(self) -> "Recipe":
        """Its layers are trained already, and the full rates would first undo some of that."""
        share = self.fitted_rate_share
        return replace(self, matrix_rate=share * self.matrix_rate, vector_rate=share * self.vector_rate)

    def for_blocks_of(self, draft_tokens: int) -> "Recipe":
        """For a drafter that was made with drafts of another length, at which other engines will serve it."""
        blocks = [(min(length, draft_tokens), count) for length, count in self.blocks_per_batch]
        longer = [(draft_tokens, blocks[0][1] // 2)] * (draft_tokens > self.max_draft_tokens)
        return replace(self, blocks_per_batch=(*longer, *blocks))
