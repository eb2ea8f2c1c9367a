"""The ways in which weights are stored, a file each. stored.py tells them apart."""
