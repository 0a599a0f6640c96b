"""Building an algorithm from an env's spaces and settings."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from gymnasium import Space

from tianshou_ext.algorithms.base.recipe import Recipe, Task
from tianshou_ext.engine import seeding
from tianshou_ext.settings.declared import Settings, Shapes, Values
from tianshou_ext.spaces.masks import mask_problem
from tianshou_ext.spaces.observations import space_tree


def under_recipe(kind: Any, part: type[Settings], settings: Values, *spaces: Space | None) -> Values:
    """`settings` over those of `part` that their `recipe` chooses for the algorithm class `kind`."""
    settings = dict(settings)
    if Recipe(recipe=settings.pop("recipe", "classic")).recipe == "classic":
        return settings
    return part.pick(kind.auto(Task(spaces[0], spaces[1], given=part.converted(settings)))) | settings


@dataclass(frozen=True)
class Construction:
    """The arguments of a call of `from_spaces`."""

    observation_space: Space
    action_space: Space
    seed: int
    device: torch.device
    compile: bool | Literal["auto"]
    keywords: Values

    def build(self, kind: Any) -> Any:
        spaces = (self.observation_space, self.action_space)
        settings = under_recipe(kind, kind.Config, self.keywords, *spaces)
        options = {name: settings.pop(name) for name in kind.constructor_options if name in settings}
        config = kind.Config.parse(settings)
        if not kind.multi_agent and (problem := mask_problem(space_tree(spaces[0]), spaces[1], {})):
            warnings.warn(f"{problem} It is taken as an ordinary observation.", stacklevel=3)
        with seeding.seeded_init(self.seed):
            policy = kind.build_policy(*spaces, config)
            parts = kind.build_parts(policy, config)
        for part in (policy, *parts.values()):
            if isinstance(part, torch.nn.Module):
                part.to(self.device)
        compile = self.device.type == "cuda" if self.compile == "auto" else self.compile
        learning = kind.Learning.pick(config.to_dict())
        policy.has_built_in_critics = True
        algorithm = kind(policy=policy, seed=self.seed, compile=compile, **parts, **options, **learning)
        policy.has_built_in_critics = False  # It may yet be given to a constructor, beside other networks.
        algorithm.construction = self
        algorithm.config = config
        for optimizer in algorithm.optimizers():
            optimizer.field_decay = config.field_decay
        return algorithm

    def with_networks(self, config: Settings, saved: Values) -> "Construction":
        """With the `saved` settings in place of those that the auto recipe chose for the networks in `config`."""
        if Recipe(recipe=self.keywords.get("recipe", "classic")).recipe == "classic":
            return self
        changes = {
            name: value
            for name, value in config.converted(saved).items()
            if config.declarations()[name].shapes is Shapes.NETWORKS
            and name not in self.keywords
            and value != getattr(config, name)
        }
        return replace(self, keywords=self.keywords | changes) if changes else self
