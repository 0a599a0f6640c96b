"""Many copies of an env as one: in this process, in subprocesses, on Ray, or as the env's own vector."""
