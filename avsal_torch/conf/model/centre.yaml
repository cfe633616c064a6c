# The centre-bias baseline: a Gaussian at the centre of the frame.
streams:
  centre: {kind: centre}
fusion: {kind: unscaled}
