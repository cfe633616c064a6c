"""Building models from presets, files and overrides: Hydra configs, the registry, and model directories."""
