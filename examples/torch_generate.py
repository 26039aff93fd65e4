"""Quantizes SmolLM2 while it loads, and generates an answer with `transformers`.

pip install ".[transformers]"
python examples/torch_generate.py ["a question"]
"""

import sys
from typing import Any

from transformers import AutoTokenizer

import fastq4.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    question = sys.argv[1] if len(sys.argv) > 1 else "What is the capital of France?"
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model = fastq4.torch.from_pretrained(MODEL, format="q4_0")
    for name, reason in model.left_in_floats.items():
        print(f"{name} was not quantized: {reason}")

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
