"""Back ends run passes: the C kernels on a CPU, or torch anywhere."""
