# The values are the defaults of TrainSettings in presets/schema.py.
defaults:
  - /avsal_torch/train@_here_
