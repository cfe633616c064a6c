"""Running a model on files or live frames, and caching the streams' features."""
