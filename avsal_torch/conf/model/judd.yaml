# A linear classifier trained on gaze: Judd, Ehinger, Durand and Torralba (2009).
streams:
  judd: {kind: judd}
fusion: {kind: sum}
