# Free-energy saliency: Gu, Zhai, Lin, Yang and Zhang (2015).
streams:
  fes: {kind: fes}
fusion: {kind: sum}
