# The default model, plus DINOv2 features. DINOv2 is downloaded from the model hub on first use.
defaults: [default, _self_]
weights: accurate
streams:
  objects: {kind: appearance, backbone: dinov2, side: 336, key_interval_s: 0.8}
fusion:
  inputs: [face, appearance, objects, temporal, spatial, centre]
  experts: 7
