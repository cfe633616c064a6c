# The learned model. docs/default.md describes it and its training.
weights: default
frame_size: 640
streams:
  spatial: {kind: spatial, side: 32}
  face: {kind: people, max_faces: 16, key_interval_s: 0.8}
  temporal: {kind: motion}
  appearance: {kind: appearance, backbone: mobilenet, key_interval_s: 0.8}
  centre: {kind: framing}
  audio: {kind: listening, max_faces: 16, key_interval_s: 0.8}
fusion:
  kind: learned
  inputs: [face, appearance, temporal, spatial, centre]
  gain: 7.0
  among: face
