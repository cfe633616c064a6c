# Recorded scores of a peer model. `benchmarks.accuracy` compares with these when --peer-maps is not given.
name: UNISAL
reference: Droste, Jiao and Noble, ECCV 2020
method: >-
  The authors' released weights, which were trained on none of these data sets. Video ran at 6 frames per second through
  the recurrent path in the DHF1K domain, with the frames between interpolated. Images ran in the SALICON domain.
  Neither the maps nor the script that ran UNISAL are in this repository.
scoring: >-
  As in docs/evaluation.md, without audio: averaged within each stimulus, and then over stimuli. The data sets are the
  subsets in the model card (docs/default.md). Every tenth OSIE image is not scored.
scores:
  nss: {Find Who: 5.42, HEVC: 2.85, ASCMN: 1.13, SFU: 1.53, OSIE: 2.84, MIT1003: 2.22, EyeCrowd: 1.93, FiWI: 1.20}
  cc: {Find Who: 0.786, HEVC: 0.558, ASCMN: 0.270, SFU: 0.371, OSIE: 0.760, MIT1003: 0.707, EyeCrowd: 0.766, FiWI: 0.598}
