"""The containers that operations read: quantized weights and activations, and KV caches."""
