"""A small convolutional network for fixed-point processors and int8 runtimes, and its stream."""
