"""Evolution strategies and PPO, and the driver that checkpoints and tracks either."""
