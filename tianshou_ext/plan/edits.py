"""Which settings a run can change on the way, and which a new run takes over with another's networks."""

from tianshou_ext.errors import UsageError
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings import Values, as_text

OF_THE_NETWORKS = frozenset(
    """hidden_sizes critic_hidden_sizes head_sizes encoder_sizes critic_encoder_sizes rnn rnn_size rnn_layers critic_rnn
    critic_rnn_size critic_rnn_layers dueling layer_norm actor_layer_norm unit_weights activation share_layers
    share_parameters twin_critics ensemble_size use_gae use_state normalize_obs unit_free_obs return_scaling
    action_scaling action_bound_method prev_action prev_reward memory_norm skip_memory shared_critic_memory
    action_copies centralized_critic agent_index""".split()  # noqa: SIM905
)
_OF_THE_START = frozenset(
    """recipe seed num_envs buffer_size warmup_steps prioritized priority_alpha stored_state exploration param_noise
    param_noise_scale initial_alpha log_std_init orthogonal_init kl_coef start_from demonstrations
    episode_length""".split()  # noqa: SIM905
)


def check_edits(before: Values, plan: Plan, path: object) -> None:
    """Every other edit takes effect when the run resumes."""
    now = plan.stored()
    fixed = OF_THE_NETWORKS | _OF_THE_START | {plan.run.sized_by}
    for name in before.keys() & now.keys():
        tuning_changed = name == "alpha" and (before[name] == "auto") != (now[name] == "auto")
        if (name in fixed and before[name] != now[name]) or tuning_changed:
            raise UsageError(
                f"{name} was changed from {as_text(before[name])} to {as_text(now[name])} in {path}, but it cannot "
                "change once a run has begun. Put it back, or train a new run, perhaps with start_from."
            )
