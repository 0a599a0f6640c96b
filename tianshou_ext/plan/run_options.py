"""The settings of a run, apart from its algorithm's."""

from dataclasses import dataclass
from typing import Literal

from tianshou_ext.algorithms.base.recipe import USUAL_STEPS, Recipe, RecipeName
from tianshou_ext.envs.vector.run_envs import VectorKind
from tianshou_ext.settings.declared import Settings, Shapes, like, setting
from tianshou_ext.settings.limits import Limits, limits_setting
from tianshou_ext.settings.own import (
    Code,
    Wrapper,
    code_setting,
    functions_setting,
    names_setting,
    object_setting,
    opponents_setting,
    player_setting,
    start_setting,
    wrappers_setting,
)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Settings):
    recipe: RecipeName = like(Recipe, "recipe")
    steps: int = setting(
        USUAL_STEPS,
        "Env steps in all, summed over envs, warm-up included. 0: only imitate. auto: as many as fit in max_seconds.",
        ge=0,
    )
    candidates: int | Literal["auto"] = setting(
        "auto",
        "Under the algorithm auto, how many settings race. auto: as the cores and the budget allow. 1: no race.",
        Shapes.NOTHING,
        ge=1,
        le=1000,
    )
    seed: int = setting(
        0, "Decides the weights, the exploration, the batches and the envs.", Shapes.START, ge=0, lt=2**32
    )
    out: str | None = setting(None, "The run folder, new or empty. none: a new one under runs/.", Shapes.NOTHING)
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.", Shapes.NOTHING)
    compile: bool = setting(
        False,
        "Compile the update and acting, which costs time at the start. auto: as far as the run repays that.",
        Shapes.NOTHING,
    )
    threads: int | None = setting(
        None, "Torch's CPU threads. none: 1, or up to 8 for large networks.", Shapes.NOTHING, ge=1
    )
    progress: bool = setting(True, "Show a progress bar.", Shapes.NOTHING)
    env_kwargs: dict = setting({}, "Arguments for the env, as NAME=VALUE.", Shapes.SCORES)
    eval_env: Code | None = code_setting(
        "The env for evaluations and the verdict, such as one with held-out data. none: the training env.",
        Shapes.SCORES,
        "ID|MODULE:NAME",
    )
    eval_env_kwargs: dict = setting(
        {}, "Changes to env_kwargs for evaluations and the verdict, such as held-out data.", Shapes.SCORES
    )
    finite_horizon: bool | Literal["auto"] = setting(
        "auto",
        "The time limit ends the task, so values do not bootstrap through it. auto: if the observation shows it.",
        Shapes.START,
    )
    episode_length: int | None = setting(
        None,
        "The longest episode that the recipe plans for. none: the time limit, or else measured.",
        Shapes.START,
        ge=1,
    )
    wrappers: tuple[Wrapper, ...] = wrappers_setting(
        "Put around every env, in order. Each may come with keywords.", Shapes.SCORES
    )
    opponents: object = opponents_setting(
        "Who plays the other agents: self, random, a run folder or a function.", Shapes.SCORES
    )
    opponent_pool: int = setting(10, "Earlier policies that self-play keeps as opponents.", ge=0, le=1000)
    all_seats: bool = setting(
        False,
        "In self-play, also learn from the moves that the current policy makes in the other seats.",
        Shapes.START,
    )
    duel_episodes: int = setting(
        0,
        "In self-play, a policy must match the best so far in twice so many games to replace it. 0: the score decides.",
        ge=0,
        le=10**6,
    )
    cooperative: bool | None = setting(
        None,
        "In self-play, the seats are partners, and are evaluated together. none: if random games pay them all alike.",
        Shapes.SCORES,
    )
    seed_episodes: bool = setting(False, "Seed the env at every reset, not only at its first.")
    num_envs: int = setting(1, "Envs that collect side by side.", Shapes.START, ge=1)
    vector_env: VectorKind = setting(
        "inline",
        "Where the envs step: this process, subprocesses or Ray. auto: slow envs in subprocesses.",
        Shapes.NOTHING,
    )
    collect_steps: int = setting(1, "Env steps between updates, rounded up to a multiple of num_envs.", ge=1)
    batch_size: int = setting(256, "Transitions per gradient step.", ge=1)
    anneal_lr: bool = setting(False, "Let every learning rate fall linearly to 0 at the last step.")
    eval_every: int = setting(10_000, "Env steps between evaluations. 0: never.", ge=0)
    eval_episodes: int = setting(10, "Episodes per evaluation.", Shapes.SCORES, ge=1, le=10**7)
    eval_envs: int = setting(
        5,
        "Envs that evaluate side by side. 0: borrow the training envs. If that is one, every step counts in steps.",
        Shapes.SCORES,
        ge=0,
        le=1000,
    )
    eval_max_steps: int = setting(30_000, "Cut an evaluation episode after this many steps.", Shapes.SCORES, ge=1)
    checkpoint_every: int = setting(
        50_000, "Env steps between checkpoints. 0: only when the run stops.", Shapes.NOTHING, ge=0
    )
    log_every: int = setting(1000, "Env steps between rows of metrics.csv.", Shapes.NOTHING, ge=1)
    log_info: tuple[str, ...] = names_setting(
        "Keys of info to log: KEY at each episode's last step, or KEY:sum, :mean, :min or :max over its steps.",
        Shapes.NOTHING,
    )
    score: str = setting(
        "mean",
        "What picks the best policy: mean (the return), info/KEY, or an agent's name or its prefix.",
        Shapes.SCORES,
    )
    baseline: object = player_setting(
        "Your rule, or a run folder, which the verdict compares the agent with.", Shapes.NOTHING
    )
    limits: Limits = limits_setting(
        "By key of info, the most that an episode's sum of it may be on average.", Shapes.START
    )
    verdict_episodes: int | None = setting(
        None,
        "The most episodes that each player plays for the verdict. 0: no verdict. none: as many as its time allows.",
        Shapes.NOTHING,
        ge=0,
        le=10**6,
    )
    stop_at: float | None = setting(None, "Stop once an evaluation reaches this score.")
    patience: int | None = setting(None, "Stop after this many evaluations without a new best score.", ge=1)
    max_seconds: float | None = setting(
        None,
        "Stop after training for this long. With steps=auto, the time for the whole run.",
        gt=0,
    )
    callbacks: tuple[Code, ...] = functions_setting(
        "Functions of a Progress, called after each row of metrics.csv.", Shapes.LEARNING
    )
    logger: object = object_setting(
        "A Tianshou logger, or a function that makes one. It gets every row.", Shapes.NOTHING
    )
    start_from: object = start_setting(
        "Your rule, which the run copies and then improves on. Or a run folder, whose networks it starts with.",
        Shapes.START,
    )
    copy_steps: int | None = setting(
        None,
        "Of steps, those in which the rule is copied. none: a tenth, but from 1,000 to 20,000 and at most half.",
        Shapes.START,
        ge=1,
    )
    demonstrations: object = object_setting(
        "Episodes to learn from: a Minari dataset or its id, or dicts of arrays.",
        Shapes.START,
        "ID|MODULE:NAME",
        by_content=True,
    )


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(Settings):
    """Of the off-policy algorithms."""

    buffer_size: int = setting(1_000_000, "Transitions that the replay buffer holds.", Shapes.START, ge=1)
    warmup_steps: int = setting(1000, "Steps with random actions before learning starts.", Shapes.START, ge=0)
    updates_per_step: float = setting(1.0, "Gradient steps per env step.", gt=0)
    prioritized: bool = setting(False, "Sample in proportion to TD error.", Shapes.START)
    priority_alpha: float = setting(0.6, "Exponent on the priorities.", Shapes.START, gt=0)
    priority_beta: float = setting(0.4, "Exponent on the importance weights.", ge=0, le=1)
    imitation: float = setting(
        1.0, "First weight of imitating the rule or the demonstrations. It fades by half of steps.", Shapes.START, ge=0
    )
