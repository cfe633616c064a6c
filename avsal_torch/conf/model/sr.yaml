# Spectral residual: Hou and Zhang (2007).
streams:
  sr: {kind: sr}
fusion: {kind: sum}
