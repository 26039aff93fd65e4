"""Quantizes SmolLM2's linear layers, and generates an answer with `transformers`.

pip install ".[torch]" transformers
python examples/torch_generate.py ["a question"]
"""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastq4
from fastq4.torch import Linear, quantize_

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    question = sys.argv[1] if len(sys.argv) > 1 else "What is the capital of France?"
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    for name, reason in quantize_(model, "q4_0").items():
        print(f"{name} was not quantized: {reason}")
    # The output head is tied to the embedding, so quantize_ skips it. It holds a fifth of this
    # model's weights, so a separate quantized copy speeds up generation for a little more memory.
    model.lm_head = Linear(fastq4.quantize(model.lm_head.weight, "q8_0").pack())

    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    tokens = model.generate(**prompt, max_new_tokens=48, do_sample=False)
    print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
