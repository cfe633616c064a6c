# The proto-object paper: S = (1 + A) V. Without a sector, azimuth or table, A is estimated from stereo audio.
streams:
  protoobject: {kind: protoobject, side: 112, collapse: 3}
  direction: {kind: direction, alpha: 2.5}
fusion: {kind: product, gain: 1.0}
