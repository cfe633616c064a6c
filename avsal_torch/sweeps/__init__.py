"""`avsal sweep`: a Hydra multirun over settings, and its reports."""
