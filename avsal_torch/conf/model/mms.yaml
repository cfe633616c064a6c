# The four-stream paper's multimodal baseline: `paper` without the face stream.
defaults: [paper, _self_]
streams:
  face: null
