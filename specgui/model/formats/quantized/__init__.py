"""Quantized matrices among Hugging Face's files: one reader for each format."""
