"""`avsal evaluate`: scores of saliency maps against gaze, with their statistics, tables and figures."""
