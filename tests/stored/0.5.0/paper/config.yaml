format_version: 1
model:
  size: 16
  frame_size: 480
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
      kind: face
      min_face: 0.044
      max_faces: 32
      key_interval_s: 0.5
      spread: 0.4
      pyramid_step: 0.5
      hold_s: 2.0
    temporal:
      kind: temporal
      side: 160
      lag_s: 0.12
      blur: 0.03
      noise_floor: 0.02
    audio:
      kind: kcca
      span_s: 10.0
      regions: 24
      candidates: 5
      cepstra: 10
      kernel_width: 1.0
      eta: 0.2
      pairs: 3
      contrast: 3.0
      blur: 0.03
      smoothing_s: 0.12
  fusion:
    kind: adaptive
    tau_s: 0.25
    tau_t: 0.2
    tau_a: 0.4
    gain: 1.0
