"""For editors and the command's first check. Written by `make docs` from the settings."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypedDict


class _AlgorithmSettings(TypedDict, total=False):
    hidden_sizes: Sequence[int]
    """Widths of the hidden layers."""
    lr: float
    """Adam's learning rate."""
    normalize_obs: bool
    """Standardise Box observations by their running mean and standard deviation."""
    encoder: str | Callable[..., object] | None
    """A function from the observation space to your own first layers."""
    critic_only: Sequence[object]
    """Keys of a Dict observation that the critics see, and the actor and the trained agent do not."""
    waves: int
    """Show the networks so many sines and cosines of the vector fields too, to tell nearby places apart."""
    board_channels: int
    """For a grid of 5 to 15 cells a side, so many 4 x 4 filters that see its edges. 0: 16 of 3 x 3 that do not."""
    cell_bits: bool
    """Read a grid of bytes, of 5 to 15 cells a side, bit by bit, so that codes such as 5 and 6 look unlike."""
    gamma: float
    """Discount per step."""
    max_grad_norm: float | None
    """Clip the gradient's norm to this."""
    reward_clip: float | None
    """Learn from rewards clipped to plus or minus this. Logged returns are not clipped."""
    return_scaling: bool
    """Normalise the values that critics learn, so that the rewards' unit does not matter (PopArt)."""
    share_late_pay: bool
    """Where long episodes get their reward only at the end, learn each step's share of it (return decomposition)."""
    remove_outside_noise: bool
    """Take out of the rewards what is predicted by the observation fields that no action moves."""
    novelty: float | Literal["auto"]
    """Weight of a fading bonus for rarely seen observations. auto: only while rewards give nothing to follow."""
    field_decay: float
    """How fast the networks drop observation fields that do not help, relative to lr."""
    precision: Literal["float32", "tf32", "bfloat16"]
    """Of an update's products between hidden layers. tf32 needs CUDA, and bfloat16 hardware that has it."""
    n_step: int
    """Steps of real reward in a target before it bootstraps."""
    cut_n_step: bool
    """End an n-step return at the first action that the current policy would not take."""
    huber_loss_delta: float | None
    """Threshold of the Huber loss on TD errors. none: squared error."""
    hindsight: float
    """On an env with goals, the share of a batch whose goal is replaced by one that its episode reached."""
    target_update_freq: int
    """Gradient steps between copies to the target network."""
    is_double: bool
    """Choose the next action with the learning network (double Q)."""
    eps_start: float
    """Chance of a random action at the first step."""
    eps_end: float
    """Chance of a random action once the decay is over."""
    eps_steps: int
    """Env steps over which that chance falls linearly."""
    param_noise: bool
    """Explore with perturbed weights instead of random actions."""
    param_noise_scale: float
    """Initial standard deviation of that perturbation."""
    param_noise_divergence: float | None
    """KL that the perturbation aims for. none: that of epsilon-greedy at the current epsilon."""
    head_sizes: Sequence[int]
    """Widths of the Q head's own hidden layers."""
    layer_norm: bool
    """LayerNorm in the layers after the memory."""
    unit_weights: bool
    """Keep the weights into each unit before a LayerNorm at length 1."""
    dueling: bool
    """Split the head into a value and advantages."""
    eps_clip: float
    """How far the probability ratio may move from 1."""
    vf_coef: float
    """Weight of the value loss."""
    vf_clip: float | None
    """How far a value may move from its old prediction."""
    ent_coef: float
    """Weight of the entropy bonus."""
    kl_coef: float
    """Initial weight of the adaptive KL penalty. 0: no penalty."""
    kl_target: float
    """KL per collection that the penalty aims for."""
    use_gae: bool
    """Learn a critic. Without it, advantages are discounted returns."""
    gae_lambda: float | Literal["auto"]
    """GAE's lambda: 0 trusts the critic, 1 the rewards. auto: low where the TD errors are mostly noise."""
    bound_coef: float
    """Weight of a loss on a Box action's mean beyond its bounds, where it no longer has any effect."""
    advantage_normalization: bool
    """Standardise advantages in each minibatch."""
    recompute_advantage: bool
    """Estimate advantages again before each epoch."""
    lr_schedule: Sequence[tuple[int, float]] | None
    """Learning rate over env steps. Overrides lr."""
    ent_coef_schedule: Sequence[tuple[int, float]] | None
    """Entropy weight over env steps. Overrides ent_coef."""
    deterministic_eval: bool
    """Outside training, take the likeliest action, not a sample."""
    action_scaling: bool
    """Stretch Box actions from [-1, 1] to the space's bounds."""
    activation: Literal["relu", "tanh"]
    """Activation of the hidden layers."""
    share_layers: bool
    """The actor and the critic share all but their heads."""
    orthogonal_init: bool
    """Start from orthogonal weights and a near-uniform policy."""
    log_std_init: float
    """Initial log standard deviation of Box actions."""
    action_bound_method: Literal["clip", "tanh"] | None
    """How a sampled Box action is brought into [-1, 1]."""
    tau: float
    """How far the target networks move per update."""
    alpha: float | Literal["auto"]
    """Temperature: a fixed value, or auto to tune it to the target entropy."""
    initial_alpha: float | None
    """Where a tuned temperature starts. none: at 0.01 of PopArt's scale."""
    alpha_lr: float | None
    """Learning rate of the temperature. none: the actor's."""
    target_entropy: float | None
    """Entropy that the temperature aims for. none: chosen from the action space."""
    centered_entropy: bool
    """Values count only the entropy above its target, so that it is no reward or cost for staying alive."""
    ensemble_size: int
    """Number of critics."""
    subset_size: int
    """Critics drawn for each target."""
    target_mode: Literal["min", "mean"]
    """How the drawn critics are combined."""
    optimism: bool
    """Until an episode terminates, targets take the critics' mean. An unset initial_alpha is 30 times higher."""
    actor_delay: int
    """Critic steps per step of the actors and the targets."""
    critic_hidden_sizes: Sequence[int] | None
    """Widths of the critics' hidden layers. none: hidden_sizes."""
    actor_lr: float | None
    """The actor's learning rate. none: lr."""
    critic_lr: float | None
    """The critics' learning rate. none: lr."""
    actor_layer_norm: bool
    """LayerNorm in the actor's hidden layers."""
    action_copies: int
    """How often a critic gets a Box action, to weigh against its other inputs."""
    dropout: float
    """Dropout rate in the critics (DroQ uses about 0.01)."""
    exploration_noise: float
    """Standard deviation of that noise, per step."""
    sequence_length: int
    """Steps in a training sequence: how far back gradients reach."""
    burn_in: int
    """Steps before a sequence that warm the memory, with no loss or gradient."""
    stored_state: bool
    """Start from the memories stored when acting, not from zeros."""
    target_entropy_share: float
    """For Discrete actions, the target entropy as a share of log(legal actions)."""
    match_critics: bool
    """For a Discrete action, the actor copies the softmax of Q / alpha, so it learns where it is sure and wrong."""
    priority_max_share: float
    """A sequence's priority is this share of its largest TD error, and the rest of its mean."""
    encoder_sizes: Sequence[int]
    """Widths of the layers in which each critic encodes each observation before joining them."""
    rnn: Literal["lstm", "gru"]
    """Kind of memory. On CPU, torch has a fused kernel for lstm only."""
    rnn_size: int
    """Width of the memory."""
    rnn_layers: int
    """Depth of the memory."""
    memory_norm: bool
    """LayerNorm on the memory's output."""
    skip_memory: bool
    """The heads also see the observation itself, round the encoder and the memory."""
    twin_critics: bool
    """Two critics per agent. Targets use the lower."""
    shared_critic_memory: bool
    """The two critics are two heads on one encoder and memory."""
    critic_encoder_sizes: Sequence[int] | None
    """The critics' own encoder_sizes."""
    critic_rnn: Literal["lstm", "gru"] | None
    """The critics' own rnn."""
    critic_rnn_size: int | None
    """The critics' own rnn_size."""
    critic_rnn_layers: int | None
    """The critics' own rnn_layers."""
    policy_noise: float
    """Standard deviation of the noise on Box target actions."""
    noise_clip: float
    """Bound on that noise."""
    logit_penalty: float
    """Weight of the actors' mean squared raw output."""
    actor_l2: float
    """Weight of half the actors' squared weights. Biases are free."""
    critic_l2: float
    """Weight of half the critics' squared weights. Biases are free."""
    gumbel_temperature: float
    """Softness of the gradient through a discrete action."""
    use_state: bool
    """The critics see the env's state() in place of all observations."""
    exploration: Literal["gaussian", "ou"]
    """Noise on Box actions: independent, or Ornstein-Uhlenbeck. Discrete actions are sampled."""
    ou_theta: float
    """How fast Ornstein-Uhlenbeck noise returns to zero."""
    share_parameters: bool
    """Agents with equal spaces whose names differ only in a final number share networks."""
    centralized_critic: bool
    """An agent's critic also sees the others. Without that it is IPPO."""


class AlgorithmKeywords(_AlgorithmSettings, total=False):
    gradient_steps: int
    recipe: Literal["auto", "classic"]
    """auto chooses settings from the env and the budget. classic follows the papers."""


class TrainKeywords(_AlgorithmSettings, total=False):
    recipe: Literal["auto", "classic"]
    """auto chooses settings from the env and the budget. classic follows the papers."""
    steps: int | Literal["auto"]
    """Env steps in all, summed over envs, warm-up included. 0: only imitate. auto: as many as fit in max_seconds."""
    candidates: int | Literal["auto"]
    """Under the algorithm auto, how many settings race. auto: as the cores and the budget allow. 1: no race."""
    seed: int
    """Decides the weights, the exploration, the batches and the envs."""
    device: str
    """auto, cpu, cuda or cuda:N."""
    compile: bool | Literal["auto"]
    """Compile the update and acting, which costs time at the start. auto: as far as the run repays that."""
    threads: int | None
    """Torch's CPU threads. none: 1, or up to 8 for large networks."""
    progress: bool
    """Show a progress bar."""
    env_kwargs: Mapping[str, object]
    """Arguments for the env, as NAME=VALUE."""
    eval_env: str | Callable[..., object] | None
    """The env for evaluations and the verdict, such as one with held-out data. none: the training env."""
    eval_env_kwargs: Mapping[str, object]
    """Changes to env_kwargs for evaluations and the verdict, such as held-out data."""
    finite_horizon: bool | Literal["auto"]
    """The time limit ends the task, so values do not bootstrap through it. auto: if the observation shows it."""
    episode_length: int | None
    """The longest episode that the recipe plans for. none: the time limit, or else measured."""
    wrappers: Sequence[object]
    """Put around every env, in order. Each may come with keywords."""
    opponents: object
    """Who plays the other agents: self, random, a run folder or a function."""
    opponent_pool: int
    """Earlier policies that self-play keeps as opponents."""
    all_seats: bool
    """In self-play, also learn from the moves that the current policy makes in the other seats."""
    duel_episodes: int
    """In self-play, a policy must match the best so far in twice so many games to replace it. 0: the score decides."""
    cooperative: bool | None
    """In self-play, the seats are partners, and are evaluated together. none: if random games pay them all alike."""
    seed_episodes: bool
    """Seed the env at every reset, not only at its first."""
    num_envs: int
    """Envs that collect side by side."""
    vector_env: Literal["inline", "subprocess", "ray"] | Literal["auto"]
    """Where the envs step: this process, subprocesses or Ray. auto: slow envs in subprocesses."""
    collect_steps: int
    """Env steps between updates, rounded up to a multiple of num_envs."""
    batch_size: int
    """Transitions per gradient step."""
    anneal_lr: bool
    """Let every learning rate fall linearly to 0 at the last step."""
    eval_every: int
    """Env steps between evaluations. 0: never."""
    eval_episodes: int
    """Episodes per evaluation."""
    eval_envs: int
    """Envs that evaluate side by side. 0: borrow the training envs. If that is one, every step counts in steps."""
    eval_max_steps: int
    """Cut an evaluation episode after this many steps."""
    checkpoint_every: int
    """Env steps between checkpoints. 0: only when the run stops."""
    log_every: int
    """Env steps between rows of metrics.csv."""
    log_info: Sequence[object]
    """Keys of info to log: KEY at each episode's last step, or KEY:sum, :mean, :min or :max over its steps."""
    score: str
    """What picks the best policy: mean (the return), info/KEY, or an agent's name or its prefix."""
    baseline: object
    """Your rule, or a run folder, which the verdict compares the agent with."""
    limits: Callable[..., object]
    """By key of info, the most that an episode's sum of it may be on average."""
    verdict_episodes: int | None
    """The most episodes that each player plays for the verdict. 0: no verdict. none: as many as its time allows."""
    stop_at: float | None
    """Stop once an evaluation reaches this score."""
    patience: int | None
    """Stop after this many evaluations without a new best score."""
    max_seconds: float | None
    """Stop after training for this long. With steps=auto, the time for the whole run."""
    callbacks: Sequence[object]
    """Functions of a Progress, called after each row of metrics.csv."""
    logger: object
    """A Tianshou logger, or a function that makes one. It gets every row."""
    start_from: object
    """Your rule, which the run copies and then improves on. Or a run folder, whose networks it starts with."""
    copy_steps: int | None
    """Of steps, those in which the rule is copied. none: a tenth, but from 1,000 to 20,000 and at most half."""
    demonstrations: object
    """Episodes to learn from: a Minari dataset or its id, or dicts of arrays."""
    buffer_size: int
    """Transitions that the replay buffer holds."""
    warmup_steps: int
    """Steps with random actions before learning starts."""
    updates_per_step: float
    """Gradient steps per env step."""
    prioritized: bool
    """Sample in proportion to TD error."""
    priority_alpha: float
    """Exponent on the priorities."""
    priority_beta: float
    """Exponent on the importance weights."""
    imitation: float
    """First weight of imitating the rule or the demonstrations. It fades by half of steps."""
    epochs: int
    """Passes over each collection."""
    prev_action: bool
    """Show the networks the previous action."""
    prev_reward: bool
    """Show the networks the previous reward. act() then needs it."""
    out: str | os.PathLike | None


SETTINGS = {
    "dqn": ["recipe", "steps", "candidates", "seed", "out", "device", "compile", "threads", "progress", "env_kwargs", "eval_env", "eval_env_kwargs", "finite_horizon", "episode_length", "wrappers", "opponents", "opponent_pool", "all_seats", "duel_episodes", "cooperative", "seed_episodes", "num_envs", "vector_env", "collect_steps", "batch_size", "anneal_lr", "eval_every", "eval_episodes", "eval_envs", "eval_max_steps", "checkpoint_every", "log_every", "log_info", "score", "baseline", "limits", "verdict_episodes", "stop_at", "patience", "max_seconds", "callbacks", "logger", "start_from", "copy_steps", "demonstrations", "buffer_size", "warmup_steps", "updates_per_step", "prioritized", "priority_alpha", "priority_beta", "imitation", "hidden_sizes", "lr", "normalize_obs", "encoder", "critic_only", "waves", "board_channels", "cell_bits", "gamma", "max_grad_norm", "reward_clip", "return_scaling", "share_late_pay", "remove_outside_noise", "novelty", "field_decay", "precision", "n_step", "cut_n_step", "huber_loss_delta", "hindsight", "target_update_freq", "is_double", "eps_start", "eps_end", "eps_steps", "param_noise", "param_noise_scale", "param_noise_divergence", "head_sizes", "layer_norm", "unit_weights", "dueling"],
    "ppo": ["recipe", "steps", "candidates", "seed", "out", "device", "compile", "threads", "progress", "env_kwargs", "eval_env", "eval_env_kwargs", "finite_horizon", "episode_length", "wrappers", "opponents", "opponent_pool", "all_seats", "duel_episodes", "cooperative", "seed_episodes", "num_envs", "vector_env", "collect_steps", "batch_size", "anneal_lr", "eval_every", "eval_episodes", "eval_envs", "eval_max_steps", "checkpoint_every", "log_every", "log_info", "score", "baseline", "limits", "verdict_episodes", "stop_at", "patience", "max_seconds", "callbacks", "logger", "start_from", "copy_steps", "demonstrations", "epochs", "hidden_sizes", "lr", "normalize_obs", "encoder", "critic_only", "waves", "board_channels", "cell_bits", "gamma", "max_grad_norm", "reward_clip", "return_scaling", "share_late_pay", "remove_outside_noise", "novelty", "field_decay", "precision", "eps_clip", "vf_coef", "vf_clip", "ent_coef", "kl_coef", "kl_target", "use_gae", "gae_lambda", "bound_coef", "advantage_normalization", "recompute_advantage", "lr_schedule", "ent_coef_schedule", "deterministic_eval", "action_scaling", "activation", "share_layers", "orthogonal_init", "log_std_init", "action_bound_method"],
    "redq": ["recipe", "steps", "candidates", "seed", "out", "device", "compile", "threads", "progress", "env_kwargs", "eval_env", "eval_env_kwargs", "finite_horizon", "episode_length", "wrappers", "opponents", "opponent_pool", "all_seats", "duel_episodes", "cooperative", "seed_episodes", "num_envs", "vector_env", "collect_steps", "batch_size", "anneal_lr", "eval_every", "eval_episodes", "eval_envs", "eval_max_steps", "checkpoint_every", "log_every", "log_info", "score", "baseline", "limits", "verdict_episodes", "stop_at", "patience", "max_seconds", "callbacks", "logger", "start_from", "copy_steps", "demonstrations", "buffer_size", "warmup_steps", "updates_per_step", "prioritized", "priority_alpha", "priority_beta", "imitation", "hidden_sizes", "lr", "normalize_obs", "encoder", "critic_only", "waves", "board_channels", "cell_bits", "gamma", "max_grad_norm", "reward_clip", "return_scaling", "share_late_pay", "remove_outside_noise", "novelty", "field_decay", "precision", "n_step", "cut_n_step", "huber_loss_delta", "hindsight", "tau", "alpha", "initial_alpha", "alpha_lr", "target_entropy", "centered_entropy", "ensemble_size", "subset_size", "target_mode", "optimism", "actor_delay", "critic_hidden_sizes", "actor_lr", "critic_lr", "deterministic_eval", "action_scaling", "layer_norm", "actor_layer_norm", "unit_weights", "action_copies", "dropout", "exploration_noise"],
    "rnn-sac": ["recipe", "steps", "candidates", "seed", "out", "device", "compile", "threads", "progress", "env_kwargs", "eval_env", "eval_env_kwargs", "finite_horizon", "episode_length", "wrappers", "opponents", "opponent_pool", "all_seats", "duel_episodes", "cooperative", "seed_episodes", "num_envs", "vector_env", "collect_steps", "batch_size", "anneal_lr", "eval_every", "eval_episodes", "eval_envs", "eval_max_steps", "checkpoint_every", "log_every", "log_info", "score", "baseline", "limits", "verdict_episodes", "stop_at", "patience", "max_seconds", "callbacks", "logger", "start_from", "copy_steps", "demonstrations", "buffer_size", "warmup_steps", "updates_per_step", "prioritized", "priority_alpha", "priority_beta", "imitation", "prev_action", "prev_reward", "hidden_sizes", "lr", "normalize_obs", "encoder", "critic_only", "waves", "board_channels", "cell_bits", "gamma", "max_grad_norm", "reward_clip", "return_scaling", "share_late_pay", "remove_outside_noise", "novelty", "field_decay", "precision", "n_step", "cut_n_step", "huber_loss_delta", "tau", "alpha", "initial_alpha", "alpha_lr", "target_entropy", "sequence_length", "burn_in", "stored_state", "target_entropy_share", "centered_entropy", "match_critics", "priority_max_share", "critic_hidden_sizes", "actor_lr", "critic_lr", "deterministic_eval", "action_scaling", "encoder_sizes", "rnn", "rnn_size", "rnn_layers", "memory_norm", "skip_memory", "twin_critics", "shared_critic_memory", "layer_norm", "action_copies", "critic_encoder_sizes", "critic_rnn", "critic_rnn_size", "critic_rnn_layers"],
    "recurrent-ppo": ["recipe", "steps", "candidates", "seed", "out", "device", "compile", "threads", "progress", "env_kwargs", "eval_env", "eval_env_kwargs", "finite_horizon", "episode_length", "wrappers", "opponents", "opponent_pool", "all_seats", "duel_episodes", "cooperative", "seed_episodes", "num_envs", "vector_env", "collect_steps", "batch_size", "anneal_lr", "eval_every", "eval_episodes", "eval_envs", "eval_max_steps", "checkpoint_every", "log_every", "log_info", "score", "baseline", "limits", "verdict_episodes", "stop_at", "patience", "max_seconds", "callbacks", "logger", "start_from", "copy_steps", "demonstrations", "epochs", "prev_action", "prev_reward", "hidden_sizes", "lr", "normalize_obs", "encoder", "critic_only", "waves", "board_channels", "cell_bits", "gamma", "max_grad_norm", "reward_clip", "return_scaling", "share_late_pay", "remove_outside_noise", "novelty", "field_decay", "precision", "eps_clip", "vf_coef", "vf_clip", "ent_coef", "kl_coef", "kl_target", "use_gae", "gae_lambda", "bound_coef", "advantage_normalization", "recompute_advantage", "lr_schedule", "ent_coef_schedule", "deterministic_eval", "action_scaling", "activation", "share_layers", "orthogonal_init", "log_std_init", "action_bound_method", "sequence_length", "encoder_sizes", "rnn", "rnn_size", "rnn_layers", "memory_norm", "layer_norm", "skip_memory"],
    "maddpg": ["recipe", "steps", "candidates", "seed", "out", "device", "compile", "threads", "progress", "env_kwargs", "eval_env", "eval_env_kwargs", "finite_horizon", "episode_length", "wrappers", "opponents", "opponent_pool", "all_seats", "duel_episodes", "cooperative", "seed_episodes", "num_envs", "vector_env", "collect_steps", "batch_size", "anneal_lr", "eval_every", "eval_episodes", "eval_envs", "eval_max_steps", "checkpoint_every", "log_every", "log_info", "score", "baseline", "limits", "verdict_episodes", "stop_at", "patience", "max_seconds", "callbacks", "logger", "start_from", "copy_steps", "demonstrations", "buffer_size", "warmup_steps", "updates_per_step", "prioritized", "priority_alpha", "priority_beta", "imitation", "hidden_sizes", "lr", "normalize_obs", "encoder", "critic_only", "gamma", "max_grad_norm", "reward_clip", "return_scaling", "share_late_pay", "remove_outside_noise", "novelty", "field_decay", "precision", "n_step", "cut_n_step", "huber_loss_delta", "tau", "actor_delay", "policy_noise", "noise_clip", "logit_penalty", "actor_l2", "critic_l2", "gumbel_temperature", "use_state", "exploration", "exploration_noise", "ou_theta", "critic_hidden_sizes", "actor_lr", "critic_lr", "twin_critics", "encoder_sizes", "share_parameters"],
    "mappo": ["recipe", "steps", "candidates", "seed", "out", "device", "compile", "threads", "progress", "env_kwargs", "eval_env", "eval_env_kwargs", "finite_horizon", "episode_length", "wrappers", "opponents", "opponent_pool", "all_seats", "duel_episodes", "cooperative", "seed_episodes", "num_envs", "vector_env", "collect_steps", "batch_size", "anneal_lr", "eval_every", "eval_episodes", "eval_envs", "eval_max_steps", "checkpoint_every", "log_every", "log_info", "score", "baseline", "limits", "verdict_episodes", "stop_at", "patience", "max_seconds", "callbacks", "logger", "start_from", "copy_steps", "demonstrations", "epochs", "hidden_sizes", "lr", "normalize_obs", "encoder", "critic_only", "gamma", "max_grad_norm", "reward_clip", "return_scaling", "share_late_pay", "remove_outside_noise", "novelty", "field_decay", "precision", "eps_clip", "vf_coef", "vf_clip", "ent_coef", "kl_coef", "kl_target", "use_gae", "gae_lambda", "bound_coef", "advantage_normalization", "recompute_advantage", "lr_schedule", "ent_coef_schedule", "deterministic_eval", "activation", "orthogonal_init", "log_std_init", "share_parameters", "centralized_critic", "use_state"],
}
