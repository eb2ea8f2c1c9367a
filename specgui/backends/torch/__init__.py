"""The torch back end: eager, compiled with CUDA graphs, or exported ahead of time."""
