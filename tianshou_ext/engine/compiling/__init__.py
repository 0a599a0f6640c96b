"""The faster forms of a step: a tape, a C++ build, a CUDA graph."""
