"""Saliency metrics, and the scorer that applies them to the frames of a stimulus."""
