"""The trainers, and the session that runs one into a run folder."""
