# The trained convnet for the hardware target, in Q8.8 fixed-point arithmetic.
weights: hardware
streams:
  convnet: {kind: convnet, net: pretrained, arithmetic: q8.8}
  direction: {kind: direction}
fusion: {kind: product, gain: 1.0}
