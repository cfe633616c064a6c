"""The audio streams that detect the active speaker and localize non-speech sources."""
