"""A package, so that the tests can share `feature_labs`."""
