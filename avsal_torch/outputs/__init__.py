"""Output files of a prediction: their names, their writers, and their discovery."""
