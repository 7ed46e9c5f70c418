"""From PyTensor graphs and Numba functions to cached machine code."""
