"""The numerical core: transitions, linear systems and batch scheduling. Not public."""
