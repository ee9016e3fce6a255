"""How long a step and a KV transfer take, from a batch's sums."""

from collections.abc import Iterable
from dataclasses import dataclass

from engines.sim.cost.kernels import experts_used

SHARPNESS = 3


@dataclass(frozen=True)
class CostModel:
    """For one DP rank of a worker. Every time is that of its slowest GPU, in seconds.

    The arithmetic has no branch, so a fit can give it arrays in place of numbers.
    """

    fixed_s: float
    floor_s: float
    """The CPU's time to launch a pure decode step: none under a CUDA graph."""
    prefill_floor_s: float
    """What a step with a prompt in it adds to that."""
    sequence_s: float
    host_sequence_s: float
    token_s: float
    """Collectives, and the passes over each token's hidden state."""
    root_token_s: float
    """For the root of the tokens: an all-reduce reaches its link's rate only with large messages."""
    matmul_s_per_token: float
    logits_s_per_sequence: float
    dense_read_s: float
    experts_s_per_token: float
    expert_copies_s_per_token: float
    experts_read_s: float
    expert_hits_per_token: float
    """How often one token of each DP rank chooses a given expert, on average."""
    routing_skew: float
    expert_scatter: float
    """How far above the mean the share of experts in use is on the busiest GPU, in standard deviations of one's use."""
    attention_s_per_pair: float
    selected_s_per_pair: float
    selected_tokens: float
    """Under sparse attention a prompt's token attends to at most so many others."""
    kv_read_s_per_token: float
    drafted: float
    """Tokens that a step verifies for each sequence, beyond one."""
    draft_share: float
    draft_s: float
    """A draft model adds a share of a decode step, and its output head and sampling."""
    request_fixed_s: float
    request_s_per_token: float
    admission_steps: float
    handover_steps: float
    kv_bytes_per_token: float
    """Over all of the worker's TP ranks."""
    transfer_bytes_per_s: float
    transfer_s: float
    first_transfer_s: float
    host_sharpness: float = SHARPNESS
    """1 on a CPU, where one thread both launches the kernels and runs them, so that the two times add."""

    def step_s(self, work: Iterable[tuple[int, int]]) -> float:
        """One forward pass. Each sequence is (tokens already in its KV, new tokens)."""
        sequences = tokens = context = pairs = 0
        for cached, new in work:
            sequences += 1
            tokens += new
            context += cached + new
            pairs += new * cached + new * (new + 1) // 2
        return self.batch_s(sequences, tokens, context, pairs)

    def batch_s(self, sequences: float, tokens: float, context: float, pairs: float, evenness: float = 1.0) -> float:
        """The same from a batch's sums: new tokens, all tokens, and pairs of a new token with one that it sees.

        evenness is the DP ranks' mean of tokens over this rank's. They all share the experts' work.
        """
        of_prompts, pairs = tokens - sequences, pairs - context
        tokens = tokens + self.drafted * sequences
        routed = tokens * evenness
        used = experts_used(self.expert_hits_per_token * routed, self.routing_skew)
        used = used + self.expert_scatter * (used * (1 - used)) ** 0.5
        matmul_s = tokens * self.matmul_s_per_token + sequences * self.logits_s_per_sequence
        experts_s, experts_read_s = routed * self.experts_s_per_token, used * self.experts_read_s
        kernels_s = (
            self.fixed_s
            + tokens * self.token_s
            + tokens**0.5 * self.root_token_s
            + routed * self.expert_copies_s_per_token
            + (matmul_s * matmul_s + self.dense_read_s * self.dense_read_s) ** 0.5
            + (experts_s * experts_s + experts_read_s * experts_read_s) ** 0.5
            + pairs * self.attention_s_per_pair
            + least(pairs, of_prompts * self.selected_tokens) * self.selected_s_per_pair
        )
        kernels_s = kernels_s * (1 + self.draft_share / (1 + (of_prompts > 0) * self.drafted)) + self.draft_s
        host_s = self.floor_s + (of_prompts > 0) * self.prefill_floor_s + sequences * self.host_sequence_s
        sharpness = self.host_sharpness  # the longer of the two, with a rounded corner
        step_s: float = (kernels_s**sharpness + host_s**sharpness) ** (1 / sharpness)
        return step_s + sequences * self.sequence_s + context * self.kv_read_s_per_token

    def decode_line(self, sequences: int) -> tuple[float, float]:
        """A pure decode step takes the first, plus the second for each token of context."""
        return self.batch_s(sequences, sequences, 0, 0), self.kv_read_s_per_token

    def request_s(self, prompt_tokens: float, step_s: float = 0) -> float:
        """From a request's arrival until the scheduler has it, while its decode steps take step_s. No GPU is held."""
        return self.request_fixed_s + prompt_tokens * self.request_s_per_token + self.admission_steps * step_s

    def wire_s(self, tokens: float) -> float:
        """How long this much KV occupies the link. transfer_s comes on top, and overlaps."""
        return tokens * self.kv_bytes_per_token / self.transfer_bytes_per_s


def least(one: float, other: float) -> float:
    """min, for arrays too."""
    return (one + other - abs(one - other)) / 2
