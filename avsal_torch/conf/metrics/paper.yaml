# Frames are weighted equally, as in the four-stream paper.
defaults: [default, _self_]
average: frame
