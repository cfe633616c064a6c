# Cerf, Harel, Einhaeuser and Koch (2007): faces as a fourth channel beside GBVS's three.
streams:
  gbvs: {kind: gbvs}
  face: {kind: face}
fusion:
  kind: sum
  weights: {gbvs: 3, face: 1}
