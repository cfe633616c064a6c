format_version: 1
model:
  size: 16
  frame_size: 640
  max_fps: 40.0
  window: null
  streams:
    spatial:
      kind: spatial
      side: 32
      patch: 5
      ridge: 0.0001
      blur: 0.03
      solver: elimination
    face:
      kind: people
      min_face: 0.044
      max_faces: 16
      key_interval_s: 0.8
      reaction_s: 0.16
      pyramid_step: 0.5
      hold_s: 2.0
    temporal:
      kind: motion
      reaction_s: 0.16
    centre:
      kind: framing
      reaction_s: 0.16
    audio:
      kind: listening
      min_face: 0.044
      max_faces: 16
      key_interval_s: 0.8
      span_s: 10.0
      max_lag_s: 0.8
      pyramid_step: 0.5
      hold_s: 2.0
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
    among: face
