# Hypercomplex Fourier transform: Li, Levine, An, Xu and He (2013).
streams:
  hft: {kind: hft}
fusion: {kind: sum}
