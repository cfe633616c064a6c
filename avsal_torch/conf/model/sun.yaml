# Saliency using natural statistics: Zhang, Tong, Marks, Shan and Cottrell (2008).
streams:
  sun: {kind: sun}
fusion: {kind: sum}
