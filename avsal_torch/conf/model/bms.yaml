# Boolean-map saliency: Zhang and Sclaroff (2013).
streams:
  bms: {kind: bms}
fusion: {kind: sum}
