"""Tensor operations that are independent of any saliency model."""
