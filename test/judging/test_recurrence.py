"""Records are told from everything else that repeats its values."""

import numpy as np
import pytest

from tianshou_ext.inference.intervals import paired
from tianshou_ext.judging.play.recurrence import distinct_rows, replays

RNG = np.random.default_rng(0)
WALK, STEPS = 100 + RNG.normal(size=3000).cumsum(), np.arange(200)
PROFILE = RNG.random(96)


def from_record(record):
    return lambda rng: record[(first := rng.integers(len(record) - 200)) : first + 200]


RECORDS = {
    "prices": from_record(WALK),
    "prices in cents": from_record(WALK.round(2)),
    "returns": from_record(np.diff(np.log(WALK + 100))),
    "units sold": from_record(RNG.poisson(5000, 3000)),
    "hourly values on a finer clock": from_record(WALK[:600].repeat(4)),
}
FRESH = {
    "draws": lambda rng: rng.normal(size=200),
    "prices in cents": lambda rng: (100 + rng.normal(size=200).cumsum()).round(2),
    "counts": lambda rng: rng.poisson(5000, 200),
    "scaled counts": lambda rng: rng.poisson(5000, 200) / 7000,
    "logs of counts": lambda rng: np.log1p(rng.poisson(5000, 200)),
    "ratios of counts": lambda rng: rng.integers(1, 40, 200) / rng.integers(1, 40, 200),
    "a walk on a grid": lambda rng: (rng.integers(500) + rng.choice([-1, 1], 200).cumsum()) / 500,
    "a speed beside a large offset": lambda rng: 1e9 + 300 * (rng.choice([-1, 1], 200) + rng.random(200) / 50).cumsum(),
    "a position that is often 0 or 1": lambda rng: np.choose(rng.integers(3, size=200), [0, 1, rng.normal(size=200)]),
    "a clock": lambda rng: STEPS / 200,
    "a clock from any start": lambda rng: (rng.integers(800) + STEPS) / 1000,
    "the season": lambda rng: np.sin(2 * np.pi * (rng.integers(365) + STEPS) / 365),
    "a daily profile": lambda rng: PROFILE[(rng.integers(96) + STEPS) % 96],
}


def episodes(draw, count, seed):
    rng = np.random.default_rng(seed)
    return [np.float64(draw(rng)) for _ in range(count)]


@pytest.mark.parametrize("trained", [30, 300])
@pytest.mark.parametrize(("kinds", "name"), [(kinds, name) for kinds in (RECORDS, FRESH) for name in kinds])
def test_only_a_record_replays(kinds, name, trained):
    known = np.concatenate(episodes(kinds[name], trained, 1))
    met = episodes(kinds[name], 10, 2)
    assert replays(known, met) == (kinds is RECORDS)
    assert "offset" in name or replays(np.float32(known), np.float32(met)) == (kinds is RECORDS)


def test_another_part_of_a_record_is_new():
    for record in (WALK, WALK.round(2)):
        assert not replays(record[:2000], episodes(from_record(record[2000:]), 10, 0))


def test_overlapping_episodes_count_once():
    rows = np.float32(WALK)
    assert distinct_rows([rows[:103], rows[100:203]]) == 1
    assert distinct_rows([rows[:1000], rows[:1000], rows[:1000]]) == pytest.approx(1 / 3, rel=0.01)
    assert distinct_rows([rows[:1000], rows[500:1500]]) == pytest.approx(1 / 1.5, rel=0.01)


@pytest.mark.parametrize("count", [20, 160])
def test_a_gain_that_is_the_luck_of_a_short_record_is_seldom_certified(count):
    rng, wins = np.random.default_rng(0), []
    for _ in range(600):
        moves = np.float32(rng.normal(size=300))
        played = [moves[first : first + 20] for first in rng.integers(280, size=count)]
        wins.append(paired(np.sum(played, 1), np.zeros(count), False, distinct=distinct_rows(played)).low > 0)
    assert np.mean(wins) <= 0.04
