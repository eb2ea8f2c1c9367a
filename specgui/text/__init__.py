"""Between text and token ids: tokenizers, chat formats, and decoding as a reply streams."""
