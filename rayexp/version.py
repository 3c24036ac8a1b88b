"""Kept in the code, since a job brings the code without installing it."""

__version__ = "0.1.0"
