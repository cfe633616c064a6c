# The values are the defaults of GazeSettings in presets/schema.py.
defaults:
  - /avsal_torch/gaze@_here_
