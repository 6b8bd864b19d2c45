"""Optimizers built around other optimizers, one file per job."""
