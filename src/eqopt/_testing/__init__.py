"""The checks behind `eqopt.testing`."""
