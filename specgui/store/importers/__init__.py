"""Readers of what other chat programs export."""
