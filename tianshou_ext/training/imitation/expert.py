"""The user's rule at the side of a run's collector. It says what it would do in each state that the envs reach."""

from typing import cast

import numpy as np

from tianshou_ext.algorithms.base.expert_actions import expert_record
from tianshou_ext.collect.acting import Decision
from tianshou_ext.collect.episodes import Players
from tianshou_ext.envs.players.rules import takes_info
from tianshou_ext.envs.vector.native import NativeEnvs
from tianshou_ext.judging.play.players import agent_names, batched_players, found_player
from tianshou_ext.prepare.environment import batched_env
from tianshou_ext.replay.table import STARTS
from tianshou_ext.spaces.infos import boxed
from tianshou_ext.spaces.joint import JointActionSpace
from tianshou_ext.training.build.setup import Setup
from tianshou_ext.tree import Info, Raw, Tree, leaves

NAME = "The rule in start_from"


class Expert:
    """It runs in this process, wherever the envs are. Each env has its own copy of a rule with state."""

    def __init__(self, setup: Setup) -> None:
        run = setup.plan.run
        interface = setup.env.interface
        who = found_player(run.rule, NAME, interface, setup.plan.values()["encoder"])
        self.rng = np.random.default_rng(run.seed)
        bare = None if run.wrappers else batched_env(setup.envs)
        self._players = batched_players(who, NAME, interface, run.num_envs, True, self.rng, set(), bare)
        self._envs = setup.envs
        self._policy = setup.algorithm.policy
        self._format = interface.action_format()
        self._reads_info = any(callable(one) and takes_info(one) for one in leaves(cast(Tree, who)))
        if isinstance(self._envs, NativeEnvs):
            self._envs.whole_infos = self._reads_info or bool(interface.agents)
        self.acts = True
        """Whether its own actions are taken, and not the policy's."""

    def __call__(self, decision: Decision, act: np.ndarray) -> np.ndarray:
        shown = {env: own for env, own in enumerate(self._shown()) if own is not None}
        if starts := [env for env in shown if decision.record["start"][env] == STARTS]:
            self._players.reset(starts, [None] * len(starts))
        expert_actions = act.copy()
        if shown:
            obs, rewards, infos = zip(*shown.values(), strict=True)
            chosen = self._players.act(np.array(list(shown)), boxed(obs), np.array(rewards), list(infos))
            expert_actions[list(shown)] = self._in_policy_scale(list(chosen))
        decision.record |= expert_record(expert_actions)
        return expert_actions if self.acts else act

    def recall(self, env: int, step: int) -> None:
        """Show a rule a step of an episode that is being replayed, which gives it back the state that it had."""
        if isinstance(self._players, Players) and (shown := self._shown()[env]):
            if not step:
                self._players.reset([env], [None])
            self._players.players[env].act(*shown)

    def _shown(self) -> list[tuple[Raw, Raw, Info] | None]:
        if isinstance(self._envs, NativeEnvs):
            return self._envs.shown()
        return self._envs.get_env_attr("shown_with_info" if self._reads_info else "shown_with_masks")

    def _in_policy_scale(self, chosen: list[Raw]) -> np.ndarray:
        actions = self._policy.actions
        if not isinstance(actions.space, JointActionSpace):
            return actions.from_env(np.array(list(map(self._format.flatten, chosen)) if self._format else chosen))
        joint = np.zeros((len(chosen), actions.size))
        agents = {agent.name: agent for agent in actions.space.agents}
        for row, own in zip(joint, chosen, strict=True):
            for agent, name in agent_names(own, agents).items():
                row[agents[name].columns] = agents[name].from_env(own[agent])
        return actions.from_env(joint)
