# @package _global_
# Sweeps the four-stream paper's thresholds, at the published gain and at a gain high enough for them to affect the map.
defaults:
  - override /model: paper

hydra:
  sweeper:
    params:
      model.fusion.tau_s: 0.1,0.25,0.4
      model.fusion.tau_a: 0.2,0.4,0.6
      model.fusion.gain: 1,10
