# Itti, Koch and Niebur (1998).
streams:
  itti: {kind: itti}
fusion: {kind: sum}
