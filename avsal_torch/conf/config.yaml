# The root config of every command. `avsal sweep DATA --cfg job` prints the composed result.
defaults:
  - avsal_torch/root@_here_  # the defaults of CacheSettings and SweepSettings in presets/schema.py
  - _self_
  - model: default
  - train: default
  - metrics: default
  - gaze: default
  - dataset: null  # The command selects DATA/dataset.yaml here.
