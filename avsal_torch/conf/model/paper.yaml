# The four-stream model as published. docs/paper.md justifies each value that the paper leaves open.
# Lengths are fractions of the frame's long side, except `side`, which is in pixels.
streams:
  spatial:
    side: 64
    patch: 5
    blur: 0.03
  face:
    min_face: 0.044  # fraction of the square root of the frame area: 16 pixels at 480x270
    key_interval_s: 0.5
    hold_s: 2.0
    spread: 0.4
  temporal:
    lag_s: 0.12  # three frames at 25 fps
    blur: 0.03
  audio:
    kind: kcca
    span_s: 10.0
    candidates: 5  # m1 and m2
    cepstra: 10  # N / 2
    pairs: 3
fusion:
  kind: adaptive
  tau_s: 0.25
  tau_t: 0.2
  tau_a: 0.4
  gain: 1.0
