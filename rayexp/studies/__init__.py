"""A checkpoint in; measurements and figures into its run folder."""
