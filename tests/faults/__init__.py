"""A package, so that the shared processes end with its tests: even idle ones use CPU time."""
