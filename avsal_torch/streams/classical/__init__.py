"""The classical saliency models that are the baselines of the four-stream paper."""
