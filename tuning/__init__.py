"""The layer for searches on Ray Tune, between the application and the analyses."""
