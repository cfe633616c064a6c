# Phase spectrum of the quaternion Fourier transform: Guo, Ma and Zhang (2008).
streams:
  pqft: {kind: pqft}
fusion: {kind: sum}
