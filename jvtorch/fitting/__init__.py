"""From frames to a result: the pilot, the options and the run."""
