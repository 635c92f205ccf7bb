"""The general integral: each subject's likelihood as an average over importance points."""
