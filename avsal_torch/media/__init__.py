"""Decoding of media files into time-aligned tensors, and encoding of outputs. Only this package imports PyAV."""
