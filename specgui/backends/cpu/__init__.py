"""The C kernels, and the Python that builds, feeds and calls them."""
