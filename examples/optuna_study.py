"""An Optuna study that drops poor trials early. Needs optuna."""

import optuna

import tianshou_ext as tx


def objective(trial: optuna.Trial) -> float:
    def prune(progress: tx.Progress) -> None:
        if "eval/score" in progress.metrics:
            trial.report(progress.metrics["eval/score"], progress.step)
            if trial.should_prune():
                raise optuna.TrialPruned

    lr = trial.suggest_float("lr", 1e-5, 1e-2, log=True)
    run = tx.train("ppo", "CartPole-v1", lr=lr, steps=10_000, eval_every=2000, callbacks=[prune], progress=False)
    return tx.evaluate(run, episodes=10).mean


study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(n_startup_trials=2))
study.optimize(objective, n_trials=6, n_jobs=2)
print("Best:", study.best_params, study.best_value)
