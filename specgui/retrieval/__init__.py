"""Fits a chat's files to the context: whole where they fit, and otherwise as the passages that match the question."""
