"""Which token is in which slot of a model's KV cache. The target has one, and so has a draft model."""
