# Incremental coding length: Hou and Zhang (2008).
streams:
  icl: {kind: icl}
fusion: {kind: sum}
