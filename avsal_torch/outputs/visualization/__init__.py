"""Heatmaps, overlays and figures of a result."""
