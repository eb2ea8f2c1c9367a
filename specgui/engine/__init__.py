"""The one generation loop. It knows token ids, and nothing of text. Start with engine.py."""
