"""Hugging Face Spaces: a folder that deploys, and generation under ZeroGPU."""
