"""`avsal check`: reporting how gaze was read, and searching for settings that fit the stimuli much better."""
