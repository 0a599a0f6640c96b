"""`ExperimentBuilder`, which can be named even where Tianshou's high-level API lacks its dependencies."""

from tianshou_ext.errors import UsageError, install_hint

try:
    from tianshou_ext.experiments.highlevel import ExperimentBuilder
except ModuleNotFoundError as error:
    _PROBLEM = f"Tianshou's high-level API needs {error.name}. {install_hint('highlevel')}"

    class ExperimentBuilder:  # type: ignore[no-redef]
        def __init__(self, *args: object, **kwargs: object) -> None:
            raise UsageError(_PROBLEM)
