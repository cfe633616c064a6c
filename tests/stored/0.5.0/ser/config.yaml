format_version: 1
model:
  size: 16
  frame_size: 480
  max_fps: 40.0
  window: null
  streams:
    ser:
      kind: ser
      space_time: true
      block: 9
      radius: 3
  fusion:
    kind: sum
    gain: 1.0
    weights: null
