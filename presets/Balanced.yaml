# The defaults.
version: 1
