"""The most that a prompt, a chat template or a tokenizer may take. docs/chat.md lists them.

Each limit is several times what published models need. Times are CPU time.
"""

TEXT_CHARACTERS = 1 << 23  # of a prompt, of a template's output, and of decoded text

TEMPLATE_BYTES = 1 << 20
TEMPLATE_SECONDS = 2.0  # to compile it, and the fixed part of each conversation's limit
TEMPLATE_SECONDS_PER_MESSAGE = 0.02
TEMPLATE_MEMORY = 512 << 20

TOKENIZER_BYTES = 128 << 20  # of tokenizer.json, or of the tokens and merges in a GGUF file
TOKENIZER_LOAD_SECONDS = 20.0
TOKENIZER_SECONDS = 5.0  # the fixed part of each text's limit
TOKENIZER_SECONDS_PER_CHARACTER = 20e-6
TOKENIZER_MEMORY = 3 << 30
