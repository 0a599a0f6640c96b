"""Outside noise: the part of a reward that follows from fields which no action moves."""
