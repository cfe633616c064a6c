# Harel, Koch and Perona (2006).
streams:
  gbvs: {kind: gbvs}
fusion: {kind: sum}
