"""Trains LoRA adapters for a few steps over SmolLM2's frozen 4-bit weights.

pip install ".[torch]" transformers
python examples/torch_lora.py
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastq4.torch import Linear, quantize_

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The lighthouse of Varnholm is painted green, and its keeper collects brass thimbles."
RANK, STEPS = 8, 10


class LoRA(nn.Module):
    """Computes `base(x) + up(down(x))`. Only the low-rank `down` and `up` are trained."""

    def __init__(self, base: Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def main() -> None:
    torch.manual_seed(0)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    quantize_(model, "q4_0")
    model.requires_grad_(False)
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = LoRA(attention.q_proj), LoRA(attention.v_proj)

    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    print(f"training {sum(parameter.numel() for parameter in adapters):,} parameters")
    optimizer = torch.optim.AdamW(adapters, lr=3e-3)
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    for step in range(STEPS):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
