SMALL_MAPS = "metrics.size=40"  # speeds up the tests that do not depend on the resolution of scoring
