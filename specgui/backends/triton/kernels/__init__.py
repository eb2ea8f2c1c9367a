"""Triton kernels. A row's result never depends on the other rows of its pass, since each sum has one order.

- Tiles along a summed axis, and splits of it, depend only on the model's shape. Nothing is atomic.
- The compiler may not fuse a product with a sum, so that is written out where it is wanted.
- Counts and lengths are read on the device, so that one CUDA graph serves every pass of its size.
"""
