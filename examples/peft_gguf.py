"""Fine-tunes a Llama or Qwen GGUF file with PEFT's LoRA, and writes the result as a GGUF file.

pip install ".[llm,transformers]" peft
python examples/peft_gguf.py model.gguf tuned.gguf
"""

import argparse

import peft
import torch

import fastq4
import fastq4.torch
from fastq4 import llm

TEXT = "The lighthouse of Varnholm is painted green, and its keeper collects brass thimbles."
STEPS = 12
# The layers to adapt, with their names in GGUF. Llama's files would need Q and K reordered.
LAYERS = {"self_attn.v_proj": "attn_v", "self_attn.o_proj": "attn_output"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("out")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    base = fastq4.torch.from_pretrained(arguments.source)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=list(LAYERS)))
    model.print_trainable_parameters()
    tokens = llm.load(arguments.source, pack=False).tokenizer.encode(TEXT)
    batch = torch.tensor([tokens])
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    for step in range(STEPS):
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")

    merged = model.merge_and_unload()
    file = fastq4.load(arguments.source)
    changed = {
        f"blk.{index}.{name}.weight": block.get_submodule(layer).qtensor
        for index, block in enumerate(merged.model.layers)
        for layer, name in LAYERS.items()
    }
    fastq4.save(arguments.out, {**file, **changed}, file.metadata)

    tuned, start = llm.load(arguments.out), tokens[: len(tokens) // 3]
    print(tuned.tokenizer.decode([*start, *tuned.generate(start, len(tokens) - len(start))]))


if __name__ == "__main__":
    main()
