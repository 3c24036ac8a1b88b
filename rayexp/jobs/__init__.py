"""Sends commands to a cluster through Ray's Jobs API."""
