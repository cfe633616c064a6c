"""The browser viewer for clips, studies and live sources, and its static reports."""
