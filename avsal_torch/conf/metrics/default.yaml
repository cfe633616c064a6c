# The values are the defaults of MetricSettings in presets/schema.py.
defaults:
  - /avsal_torch/metrics@_here_
