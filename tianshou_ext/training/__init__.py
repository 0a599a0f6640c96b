"""One run: its set-up, and what happens between the trainer's collections."""
