# The four-stream paper's data set, in the layout of the STAViS distribution.
defaults: [default, _self_]
dataset: AVAD
