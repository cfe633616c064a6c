# The fixed features of NeuFlow's attention demo, which the proto-object paper's hardware extends.
defaults: [hardware, _self_]
weights: null
streams:
  convnet: {net: attention}
