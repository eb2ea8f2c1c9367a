"""Pictures to embeddings, by transformers' own vision towers and image processors."""
