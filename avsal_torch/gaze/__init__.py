"""Loading eye-tracking data: eye tracker exports, fixation tables and public data sets."""
