"""The model families, a file each. base.py says what a family may change, and registry.py lists them."""
