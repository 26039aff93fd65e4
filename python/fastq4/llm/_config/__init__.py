"""Reads a model's architecture and settings from config.json or from GGUF metadata."""
