format_version: 1
model:
  size: 16
  frame_size: 640
  max_fps: 40.0
  window: null
  streams:
    spatial:
      kind: spatial
      side: 64
      patch: 5
      ridge: 0.0001
      blur: 0.03
      solver: elimination
    face:
      kind: people
      min_face: 0.053
      max_faces: 16
      key_interval_s: 0.5
    temporal:
      kind: motion
    appearance:
      kind: appearance
      backbone: mobilenet
      side: 320
      key_interval_s: 0.5
      components: 96
    centre:
      kind: framing
    audio:
      kind: synchrony
      min_face: 0.053
      max_faces: 16
      key_interval_s: 0.5
      span_s: 10.0
      max_lag_s: 0.8
      threshold: 2.8
  fusion:
    kind: learned
    inputs:
    - face
    - appearance
    - temporal
    - spatial
    - centre
    experts: 6
    gain: 7.0
    side: 80
