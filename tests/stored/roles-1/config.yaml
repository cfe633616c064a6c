format_version: 1
model:
  size: 24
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
    mic:
      kind: direction
      sector: 2
      azimuth: null
      table: null
      width: 0.125
      reliability: 1.0
      alpha: 2.5
      field_of_view: 90.0
      spacing_m: 0.15
  fusion:
    kind: learned
    inputs:
    - face
    - appearance
    - temporal
    - spatial
    - centre
    experts: 6
    gain: 8.0
    side: 80
