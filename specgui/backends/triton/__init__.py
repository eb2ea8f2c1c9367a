"""The transformer on an NVIDIA GPU: our own Triton kernels, recorded once and replayed as CUDA graphs."""
