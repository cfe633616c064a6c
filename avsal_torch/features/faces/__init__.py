"""Face detection, face tracking and mouth motion."""
