"""What the attention_backends study measures with: a named model, its layer, and each backend."""
