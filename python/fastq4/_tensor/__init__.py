"""The containers that operations read: quantized weights, and the storage of a KV cache."""
