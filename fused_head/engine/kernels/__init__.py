"""The Triton kernels. None is specialised on a number of rows, so a new length compiles nothing."""
