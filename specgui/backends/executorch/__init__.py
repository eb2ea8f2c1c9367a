"""Runs a program that was exported for ExecuTorch, as a pass of our own loop."""
