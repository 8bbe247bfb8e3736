"""A small Llama that offers every named site to a caller's rounding function.

It knows nothing of onnxq, so it can say what a rewritten graph should compute.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

# Takes a weight or an activation, its layer, and every site name that means it. A value with
# several readers is offered once for each reader, so no reader's value passes through twice.
Rounding = Callable[[Tensor, int | None, tuple[str, ...]], Tensor]


def unrounded(value: Tensor, layer: int | None, names: tuple[str, ...]) -> Tensor:
    return value


@dataclass(frozen=True)
class Config:
    vocabulary: int = 256
    width: int = 64
    mlp_width: int = 160
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    tied: bool = False
    seed: int = 0

    @property
    def head_size(self) -> int:
        return self.width // self.heads


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.weight


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotary position embedding, pairing each head's two halves."""
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Block(nn.Module):
    """One layer. Each projection is stored under its site's name."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        width, kv_width = config.width, config.kv_heads * config.head_size
        self.ln_attn = RMSNorm(width)
        self.attn_q = nn.Linear(width, width, bias=False)
        self.attn_k = nn.Linear(width, kv_width, bias=False)
        self.attn_v = nn.Linear(width, kv_width, bias=False)
        self.attn_proj = nn.Linear(width, width, bias=False)
        self.ln_mlp = RMSNorm(width)
        self.mlp_gate = nn.Linear(width, config.mlp_width, bias=False)
        self.mlp_up = nn.Linear(width, config.mlp_width, bias=False)
        self.mlp_down = nn.Linear(config.mlp_width, width, bias=False)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, angles: Tensor, mask: Tensor) -> Tensor:
        batch, length, width = q.shape
        size, groups = self.config.head_size, self.config.kv_heads
        # [batch, group, head in the group, position, size]: k and v broadcast over their group.
        q = q.view(batch, length, groups, self.config.heads // groups, size).permute(0, 2, 3, 1, 4)
        k, v = (x.view(batch, length, groups, 1, size).permute(0, 2, 3, 1, 4) for x in (k, v))
        scores = rotate(q, angles) @ rotate(k, angles).transpose(-1, -2) * size**-0.5
        mixed = (scores + mask).softmax(-1) @ v
        return mixed.permute(0, 3, 1, 2, 4).reshape(batch, length, width)

    def forward(self, x: Tensor, angles: Tensor, mask: Tensor, rounding: Rounding) -> Tensor:
        def at(value: Tensor, *names: str) -> Tensor:
            return rounding(value, self.layer, names)

        def linear(name: str, value: Tensor) -> Tensor:
            return functional.linear(value, at(getattr(self, name).weight, name))

        a = self.ln_attn(at(x, "re_attn_out_fx", "ln_attn", "ln_attn_in"))
        shared = ("ln_attn", "ln_attn_out", "attn_qkv_sum")
        q = at(linear("attn_q", at(a, *shared, "attn_q_in")), "attn_q_out")
        k = at(linear("attn_k", at(a, *shared, "attn_k_in")), "attn_k_out")
        v = at(linear("attn_v", at(a, *shared, "attn_v_in")), "attn_v_out")
        branch = linear("attn_proj", at(self.attend(q, k, v, angles, mask), "attn_proj_in"))
        skip = at(x, "re_attn_out_re", "add_attn", "add_attn_in_re")
        h = skip + at(branch, "add_attn", "add_attn_in_fx")

        m = self.ln_mlp(at(h, "re_mlp_out_fx", "ln_mlp", "ln_mlp_in"))
        shared = ("ln_mlp", "ln_mlp_out", "mlp_act_sum")
        gate = linear("mlp_gate", at(m, *shared, "mlp_act_gate"))
        up = linear("mlp_up", at(m, *shared, "mlp_act_up"))
        gate = functional.silu(at(gate, "mlp_gelu", "mlp_act_in"))
        gate = at(gate, "mlp_gelu", "mlp_act_out", "mul_act", "mul_act_in1")
        product = gate * at(up, "mul_act", "mul_act_in2")
        branch = linear("mlp_down", at(product, "mul_act", "mul_act_out"))
        skip = at(h, "re_mlp_out_re", "add_mlp", "add_mlp_in_re")
        return skip + at(branch, "add_mlp", "add_mlp_in_fx")


class Llama(nn.Module):
    """Token ids [batch, length] to logits [batch, length, vocabulary], with seeded weights."""

    def __init__(self, config: Config | None = None) -> None:
        super().__init__()
        self.config = config = config or Config()
        self.embed = nn.Embedding(config.vocabulary, config.width)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = RMSNorm(config.width)
        self.lm_head = nn.Linear(config.width, config.vocabulary, bias=False)
        if config.tied:
            self.lm_head.weight = self.embed.weight
        exponents = torch.arange(0, config.head_size, 2) / config.head_size
        self.frequencies = nn.Buffer(10_000.0**-exponents, persistent=False)

        generator = torch.Generator().manual_seed(config.seed)
        for weight in self.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            # Norms are not all ones, or an exporter would drop their multiply.
            weight.data = 1 + noise / 10 if weight.ndim == 1 else noise * weight.shape[1] ** -0.5
        self.eval().requires_grad_(False)

    def forward(self, input_ids: Tensor, rounding: Rounding | None = None) -> Tensor:
        rounding = rounding or unrounded  # TorchScript cannot trace a function as a default
        positions = torch.arange(input_ids.shape[1])
        angles = positions[:, None] * self.frequencies
        mask = torch.where(positions[:, None] >= positions, 0.0, -torch.inf)
        x = functional.embedding(input_ids, rounding(self.embed.weight, None, ("embed",)))
        for block in self.blocks:
            x = block(x, angles, mask, rounding)
        return functional.linear(self.norm(x), rounding(self.lm_head.weight, None, ("lm_head",)))
