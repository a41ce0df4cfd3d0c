"""The conformance kit: holds a platform to the plugin contract. Importing it imports no torch.

A plugin that passes today must pass every later kit, so a case asks only what `engine.plugin`
documents.
"""

from engine_conformance.kit import check_platform
from engine_conformance.report import Report, Result
from engine_conformance.settings import CHECKS, CheckSettings

__all__ = ["CHECKS", "CheckSettings", "Report", "Result", "check_platform"]
