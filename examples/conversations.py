"""Holds several conversations at once. Each step reads the weights once for all of them.

pip install ".[llm]"
python examples/conversations.py [MODEL]
"""

import io
import sys
import time

from fastq4 import llm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [  # one conversation in each row
    ["What is the capital of France?", "Which river runs through it?"],
    ["Name three fruits.", "Which of them is red?"],
    ["Write a line of Python that prints hello.", "Now make it print goodbye."],
    ["Who wrote Hamlet?", "Name another of his plays."],
]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would write a file in its code page
        sys.stdout.reconfigure(encoding="utf-8")
    model = llm.load(sys.argv[1] if len(sys.argv) > 1 else MODEL, format="q4_0")
    conversations: list[list[dict[str, str]]] = [[] for _ in QUESTIONS]

    for turn in zip(*QUESTIONS, strict=True):
        for messages, question in zip(conversations, turn, strict=True):
            messages.append({"role": "user", "content": question})
        prompts = [model.tokenizer.encode_chat(messages) for messages in conversations]

        start = time.perf_counter()
        replies = model.generate_batch(prompts, 48, repetition_penalty=1.1)
        print(f"{sum(map(len, replies))} tokens in {time.perf_counter() - start:.1f} s")

        for messages, reply in zip(conversations, replies, strict=True):
            messages.append({"role": "assistant", "content": model.tokenizer.decode(reply)})

    for messages in conversations:
        print()
        for message in messages:
            print(f"{message['role']}: {message['content']!r}")


if __name__ == "__main__":
    main()
