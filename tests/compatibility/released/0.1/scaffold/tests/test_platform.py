import subprocess
import sys

from engine_frozen import FrozenPlatform


def test_a_usable_platform_lists_its_devices_and_any_other_says_why() -> None:
    detection = FrozenPlatform().detect()
    assert detection.devices if detection.status == "usable" else detection.reason


def test_importing_the_plugin_does_not_import_torch() -> None:
    code = "import sys, engine_frozen; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_platform_conforms() -> None:
    command = [sys.executable, "-m", "engine", "plugin", "check", "frozen"]
    assert subprocess.run(command).returncode == 0
