format_version: 1
model:
  size: 16
  frame_size: 480
  max_fps: 40.0
  window: null
  streams:
    ser:
      kind: ser
  fusion:
    kind: sum
    gain: 1.0
    weights: null
