format_version: 1
model:
  size: 16
  frame_size: 480
  max_fps: 40.0
  window: null
  streams:
    convnet:
      kind: convnet
      net: pretrained
      arithmetic: q8.8
      lag_s: 0.12
      height: 96
      width: 160
      widths: null
      kernel: 3
      smooth: true
    direction:
      kind: direction
      sector: null
      azimuth: null
      table: null
      width: 0.125
      reliability: 1.0
      alpha: 2.5
      field_of_view: 90.0
      spacing_m: 0.15
  fusion:
    kind: product
    gain: 1.0
    weights: null
