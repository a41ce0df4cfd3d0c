from engine.executor.checkpoints import find_checkpoints  # noqa
