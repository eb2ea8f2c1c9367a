"""Measures what pays on this machine."""
