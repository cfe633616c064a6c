# Self-resemblance: Seo and Milanfar (2009).
streams:
  ser: {kind: ser}
fusion: {kind: sum}
