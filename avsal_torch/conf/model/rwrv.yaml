# Random walk with restart for video: Kim, Kim, Sim and Kim (2015).
streams:
  rwrv: {kind: rwrv}
fusion: {kind: sum}
