"""Threads, devices, compiling and CUDA graphs. Nothing here knows the model."""
