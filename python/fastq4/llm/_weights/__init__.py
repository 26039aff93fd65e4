"""Builds the decoder from a checkpoint's tensors, converting and packing them."""
