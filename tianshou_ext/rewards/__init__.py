"""The reward that is learnt from: the stages that it passes on its way from the buffer, then its scale."""
