import numpy as np
import pytest
import torch
from helpers import BOX, MEMORY, build, collect, mean_return, quick_train, solve, update
from tianshou.algorithm.optim import AdamOptimizerFactory
from toy_envs import Aim, Counter, Crowd

import tianshou_ext as tx
from tianshou_ext.rewards.popart import PopArt, first_estimate, normalized_reward


def known(shift, scale):
    popart = PopArt(0.5)
    popart.state |= {"shift": np.array(shift), "scale": np.array(scale), "known": np.array(True)}
    return popart


def test_the_first_shift_has_no_td_error_on_average():
    # Rewards 1 and 3, and the second ends it: 1 + V / 2 - V + 3 - V = 0. Less V, the returns are -1/6 and 1/3.
    centre, unit = first_estimate(np.array([1.0, 3.0]), np.array([True, False]), np.array([False, True]), 0.5)
    assert (centre, unit) == pytest.approx((8 / 3, np.sqrt((1 / 36 + 1 / 9) / 2)))


def test_an_income_moves_the_shift_and_leaves_the_scale():
    rewards, linked, never = np.array([1.0, 3.0, 2.0]), np.array([True, True, False]), np.zeros(3, bool)
    plain, paid = (first_estimate(rewards + income, linked, never, 0.9) for income in (0, 100))
    assert paid == pytest.approx((plain[0] + 1000, plain[1]))


def test_they_follow_the_targets_once_those_have_drifted():
    popart = known(10.0, 2.0)
    assert popart.follow(0.2, 1.04, rate=1) is None
    assert popart.follow(3.0, 13.0, rate=1) == pytest.approx((3, 2))
    assert (popart.shift, popart.scale) == pytest.approx((16, 4))


def test_the_scale_keeps_a_twentieth_of_its_largest():
    popart = known(0.0, 8.0)
    for _ in range(5):
        popart.follow(0.0, 0.0, rate=1)
    assert popart.scale == pytest.approx(0.4)


def test_a_normalised_target_means_the_same_target():
    discount, fitted = torch.tensor([0.5, 0.0]), {"shift": torch.tensor(10.0), "scale": torch.tensor(2.0)}
    reward, next_value = normalized_reward(torch.tensor([3.0, 3.0]), discount, fitted), (14 - 10) / 2
    assert (10 + 2 * (reward + discount * next_value)).tolist() == pytest.approx([3 + 14 / 2, 3])


@pytest.mark.parametrize(
    ("cls", "env", "settings"),
    [
        (tx.DQN, Counter, {}),
        (tx.REDQ, lambda: Counter(BOX), {}),
        (tx.RNNSAC, Counter, MEMORY),
        (tx.MADDPG, lambda: tx.ParallelEnvAdapter(Crowd()), {}),
    ],
)
def test_a_rescaling_changes_no_td_error(cls, env, settings):
    fixed = {"alpha": 0.01} if cls in (tx.REDQ, tx.RNNSAC) else {}
    algorithm = build(cls, env, recipe="auto", n_step=1, **settings | fixed)
    update(algorithm, buffer := collect(algorithm, env))
    index = buffer.sample_indices(0)[:20]
    before, unit = algorithm.td_errors(buffer, index), algorithm.reward_pipeline.popart.scale
    assert algorithm._follow_targets(2.0, 13.0, 1.0) == pytest.approx((2, 3))
    assert algorithm.reward_pipeline.popart.scale == pytest.approx(3 * unit)
    assert algorithm.td_errors(buffer, index) == pytest.approx(before, rel=1e-3, abs=1e-4)


def test_a_rescaling_changes_none_of_ppos_values():
    ppo = build(tx.PPO, Counter, recipe="auto")
    update(ppo, collect(ppo, Counter))

    def values():
        return (
            ppo.reward_pipeline.popart.shift
            + ppo.reward_pipeline.popart.scale * ppo.critic(torch.eye(2)).detach().numpy()
        )

    before = values()
    assert ppo._follow_targets(2.0, 13.0, 1.0)
    assert values() == pytest.approx(before, abs=1e-5)


class Salaried(Aim):
    def step(self, action):
        obs, reward, over, _, info = super().step(action)
        return obs, reward + 1000, False, over, info


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_an_income_of_a_thousand_times_the_profit_hides_nothing(algorithm):
    assert mean_return(solve(algorithm, Salaried), Salaried) - 4000 >= 3.5


def test_a_start_from_other_units_adapts_to_them():
    other = {"reward_unit": 1e5, "scale": (1e4, 1e-3, 1), "shift": (1e6, 5, 0)}
    first = quick_train("dqn", Aim)
    assert mean_return(solve("dqn", Aim, env_kwargs=other, start_from=first, hidden_sizes=(8,), steps=1000)) >= 3.3e5


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_returns_that_are_equal_and_huge_do_not_overflow(algorithm):
    class Huge(Aim):
        def step(self, action):
            return self._see(), 1e30, True, False, {}

    assert all(p.isfinite().all() for p in tx.load(quick_train(algorithm, Huge)).policy.parameters())


def test_with_a_users_own_critic_it_keeps_its_first_estimate():
    policy = tx.DQNPolicy(model=torch.nn.Linear(2, 3), action_space=Counter().action_space)
    dqn = tx.DQN(policy=policy, optim=AdamOptimizerFactory(lr=0.1), return_scaling=True, gradient_steps=50, seed=0)
    popart, buffer, found = dqn.reward_pipeline.popart, collect(dqn, Counter), []
    for _ in range(4):
        update(dqn, buffer)
        found.append((popart.shift.item(), popart.scale.item()))
    assert len(set(found)) == 1
    assert found[0] != (0, 1)
    with pytest.raises(tx.UsageError, match=r"field_decay.*from_spaces"):
        tx.DQN(policy=policy, optim=AdamOptimizerFactory(), field_decay=0.1)
