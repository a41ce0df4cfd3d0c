from engine.conformance.settings import CHECKS  # noqa
