# Each sample decodes several seconds of video, so the batch is small.
defaults: [default, _self_]
end_to_end: true
batch: 4
