"""How the user's code is named, told apart and checked."""

import functools

import numpy as np
import pytest
from awkward_envs import (
    Doubled,
    Echo,
    Graded,
    Particular,
    variant,
)
from helpers import (
    quick_train,
)
from torch import nn

import tianshou_ext as tx
from tianshou_ext.settings.references import reference_to


def test_code_is_told_apart_by_what_it_does():
    def scaled(factor, table=None):
        return lambda: Doubled(Echo(), (factor,)) if table is None else table

    names = [scaled(1), scaled(2), scaled(1, {"a": np.ones(9999)}), scaled(1, {"a": np.eye(1, 9999, 5000)[0] + 1})]
    names += [lambda: Echo(), lambda: Graded(), functools.partial(Particular, a=1), variant(bonus=1), variant(bonus=2)]
    names += [variant(_cost=1), variant(_cost=2)]
    assert len(set(map(reference_to, names))) == len(names)
    assert reference_to(scaled(2)) == reference_to(names[1])
    assert reference_to(Echo) == "awkward_envs:Echo"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"wrappers": [(Doubled, {"factor": 2})]}, "Doubled cannot be applied"),
        ({"wrappers": [lambda env: None]}, "returned NoneType"),
        ({"encoder": lambda: None}, "called with the observation space"),
        ({"encoder": nn.Linear(1, 1)}, "function or a class"),
        ({"logger": "os:getcwd"}, "must be a Tianshou logger"),
        ({"callbacks": ["os:getcdw"]}, "Did you mean 'getcwd'"),
    ],
)
def test_code_that_does_not_fit_is_refused(settings, words):
    with pytest.raises(tx.UsageError, match=words):
        quick_train("ppo", Echo, **settings)
