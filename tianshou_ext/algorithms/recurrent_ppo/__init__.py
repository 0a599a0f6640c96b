"""PPO with memory."""
