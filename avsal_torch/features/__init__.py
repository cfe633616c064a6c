"""Features that streams share, computed once per window: optical flow, cuts, face tracks and audio features."""
