"""Which of a run's policies it delivers: the final one, unless the best or the copy is plainly better."""

from pathlib import Path

from tianshou_ext.judging.play.arena import Arena
from tianshou_ext.judging.play.contest import EARLY, LAST, Allowance, Contest, Lengths
from tianshou_ext.judging.play.limits import broken, costs_in_words, is_unclear
from tianshou_ext.judging.play.words import with_interval
from tianshou_ext.settings.limits import excess
from tianshou_ext.store.archive import DamagedFile
from tianshou_ext.store.folder import BEST, COPY, FINAL
from tianshou_ext.store.policy_file import read_policy
from tianshou_ext.store.verdict_file import Finding

_MOST_EPISODES = 80
_FEWEST = 3
_WHAT = {BEST: BEST, COPY: f"{COPY}, the copy that the run started from,"}


def _candidates(folder: Path) -> list[str]:
    """Without those that are damaged, or were saved at the same step as an earlier one."""
    by_step: dict[int, str] = {}
    for name in (FINAL, COPY, BEST):
        try:
            if (folder / name).exists():
                by_step.setdefault(read_policy(folder / name)["step"], name)
        except DamagedFile:
            continue
    return list(by_step.values())


def choose_policy(
    folder: Path, arena: Arena, stream: tuple[int, int], allowance: Allowance, lengths: Lengths
) -> tuple[str, Finding | None]:
    """The file's name, and if it is not the final policy, why. Limits come before the score."""
    if len(names := _candidates(folder)) < 2:
        return FINAL, None
    players = {name: arena.own_player(folder / name) for name in names}
    contest = Contest(arena, players, stream, _MOST_EPISODES, allowance, lengths)
    limits = arena.plan.run.limits
    for look in contest.looks():
        if not contest.play_up_to(look) or _is_settled(contest):
            break
    if contest.count < _FEWEST and not contest.is_exact(*names):
        return FINAL, None
    excesses = {name: excess({key: own.mean for key, own in contest.costs(name).items()}, limits) for name in names}
    closest = [name for name in names if excesses[name] == min(excesses.values())]
    if FINAL in closest:
        closest = [name for name in closest if _lead_is_plain(contest, name, LAST)]
    if not closest:
        return FINAL, None
    name = max(closest, key=lambda name: contest.scores(name).mean())
    if excesses[name] < excesses[FINAL]:
        how = "comes closer to them" if broken(contest.costs(name), limits) else "keeps them"
        why = f"The final policy breaks the limits: {costs_in_words(contest.costs(FINAL), limits)}. {_WHAT[name]} {how}"
    else:
        why = f"{_WHAT[name]} beats the final policy by {with_interval(*contest.difference(name, FINAL, LAST))}"
    advice = "Training again with more steps or a lower lr may give a better one."
    return name, Finding("collapsed", f"{why}, so the run delivers that one. {advice}")


def _lead_is_plain(contest: Contest, name: str, confidence: float) -> bool:
    lead = contest.difference(name, FINAL, confidence)
    return lead.mean > 0 if contest.is_exact(name, FINAL) else lead.low > 0


def _is_settled(contest: Contest) -> bool:
    """Most runs end near their best, so one that does not even lead gets no more episodes."""
    limits = contest.arena.plan.run.limits
    others = list(contest.players)[1:]
    if contest.is_exact(*contest.players):
        return True
    if any(is_unclear(contest.costs(name), limits) for name in contest.players):
        return False
    return all(contest.difference(name, FINAL).mean <= 0 or _lead_is_plain(contest, name, EARLY) for name in others)
