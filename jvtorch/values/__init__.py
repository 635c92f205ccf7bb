"""Single columns: their numbers, dates and labels, and summaries of them that can be shared."""
