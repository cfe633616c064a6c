"""Streams that render their maps with small trained heads."""

from typing import Annotated

from avsal_torch.utils.validation import make_interval

REACTION_TIME_S = 0.16  # the saccadic latency: how long gaze stays at its position after a cut
ReactionTime = Annotated[float, make_interval(0, 1)]
