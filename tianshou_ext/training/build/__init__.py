"""Everything that a run trains with, before its first step."""
