"""The reward pipeline: the stages between a buffer's rewards and those that are learnt from, and PopArt."""
