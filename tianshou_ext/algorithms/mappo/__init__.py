"""PPO for several agents, with a centralised critic (Yu et al. 2022) or without (de Witt et al. 2020)."""
