"""Gradient transforms, one file per job."""
