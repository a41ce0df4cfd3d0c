import pytest

from engine.discovery import choose, select_platform, survey
from engine.plugin import DeviceInfo, EngineError

# Each sample, and what its reason must say.
BROKEN = {
    "no_import": "ModuleNotFoundError: No module named 'a_missing_driver'",
    "exits": "SystemExit: no licence",
    "next_version": "targets the plugin API engine.plugins.v2",
    "no_hooks": "@hookimpl",
    "typo": "engine_platfroms",
    "new_argument": "future",
    "hook_raises": "KeyError: 'ROOT'",
    "not_a_list": "must return a list of Platform instances",
    "bad_name": "'Bad Name'",
    "bad_priority": "must be an int",
    "bad_option": "Options.x has the type",
    "bare_option": "setting(default, help=...)",
    "bad_bound": "'gte'",
    "bad_dtypes": "dtypes is 'float16', but must be a collection of str",
    "bad_head_sizes": "head_sizes is 64",
    "another_cpu": "repeats the platform name 'cpu', which engine",
    "same_entry": "repeats the plugin name 'cpu', which engine",
    "same_backend": "repeats the attention backend name 'reference'",
    "same_setting": "repeats the setting 'block_size'",
    "raises": "raised OSError: no driver",
    "hangs": "no answer in 1 s",
    "segfaults": "killed by signal 11 (Segmentation fault",
    "import_segfaults": "that loaded it was killed by signal 11",
    "import_hangs": "that loaded it gave no answer in 1 s",
    "bytes_name": "bytes is not JSON serializable",
    "no_reason": "must be a str",
    "quits": "exited with status 3",
    "no_verdict": "returned True",
    "not_json": "TypeError",
    "old_driver": "Driver 1 is too old. Install 2.",
}
QUICK = {"no_import", "next_version", "another_cpu", "raises", "hangs", "segfaults", "old_driver"}


def refusal(function, *arguments):
    with pytest.raises(EngineError) as error:
        function(*arguments)
    return str(error.value)


@pytest.mark.parametrize(
    "sample", [s if s in QUICK else pytest.param(s, marks=pytest.mark.slow) for s in BROKEN]
)
def test_a_broken_plugin_is_named_stops_the_fallback_and_harms_no_other(
    install, monkeypatch, sample
):
    if sample.endswith("hangs"):
        monkeypatch.setenv("ENGINE_PROBE_TIMEOUT", "1")
    verdicts = survey(install(sample, "slow"))

    (broken,) = [v for v in verdicts if v.detection.status == "broken"]
    assert broken.plugin.distribution == f"sample_{sample}"
    assert broken.detection.remedy
    accelerator = choose(verdicts, None)
    assert accelerator.platform.name == "slow"
    assert f"sample_{sample} 1.2) is broken" in accelerator.reason
    assert type(choose(verdicts, "cpu").platform).__module__.startswith("engine_cpu")

    message = refusal(choose, [v for v in verdicts if v.name != "slow"], None)
    assert BROKEN[sample] in message
    assert f"sample_{sample} 1.2" in message
    assert "--platform cpu" in message


def test_a_broken_plugin_does_not_hand_the_work_to_what_ranks_below_the_cpu(install):
    message = refusal(select_platform, install("old_driver", "lowly"), None)
    assert "Not falling back to cpu" in message


def test_the_highest_priority_wins_and_equals_go_by_name(install):
    assert select_platform(install("twin", "slow"), None).platform.name == "slow"
    selection = select_platform(install("fast"), None)
    assert (selection.platform.name, selection.reason) == ("fast", "ranked above slow, twin, cpu")
    assert selection.detection.devices == (DeviceInfo("One", "id-1", 2**30),)


def test_absent_and_hidden_hardware_leave_the_cpu_to_run(install):
    selection = select_platform(install("gone", "masked", "emulated"), None)
    assert selection.platform.name == "cpu"
    assert "masked (from sample_masked 1.2) is hidden" in selection.reason


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gone", "is absent: No card."),
        ("masked", "is hidden: The mask is empty. Unset it."),
        ("raises", "is broken: Its probe raised OSError"),
        ("no_import", "pip uninstall sample_no_import"),
    ],
)
def test_a_platform_that_was_asked_for_never_falls_back(install, name, words):
    assert words in refusal(select_platform, install(name, "fast"), name)


def test_an_absent_platform_may_offer_to_run_on_request(install):
    selection = select_platform(install("emulated"), "emulated")
    assert (selection.platform.name, selection.detection.hints) == ("emulated", ("Slow.",))


def test_the_flag_wins_over_the_variable_which_wins_over_priority(install, monkeypatch):
    verdicts = survey(install("fast", "slow"))
    monkeypatch.setenv("ENGINE_PLATFORM", " Slow\r")
    assert choose(verdicts, None).platform.name == "slow"
    assert choose(verdicts, None).reason == "asked for by ENGINE_PLATFORM"
    assert choose(verdicts, "CPU").platform.name == "cpu"
    assert choose(verdicts, "auto").platform.name == "fast"
    monkeypatch.setenv("ENGINE_PLATFORM", "")
    assert choose(verdicts, None).platform.name == "fast"


def test_an_unknown_platform_gets_the_nearest_name_and_the_plugins_that_failed(install):
    message = refusal(select_platform, install("fast", "no_import"), "fsat")
    assert "Did you mean 'fast'?" in message
    assert "a_missing_driver" in message


def test_with_nothing_usable_every_verdict_is_given(install):
    verdicts = [v for v in survey(install("gone", "masked")) if v.name != "cpu"]
    message = refusal(choose, verdicts, None)
    assert "No card." in message
    assert "Unset it." in message


def test_a_distribution_may_serve_two_versions_of_the_api(install):
    plugins = install("both_versions")
    assert "both_versions" in plugins.platforms
    assert not any(plugin.fault for plugin in plugins.installed)


def test_an_entry_point_may_name_an_object(install):
    assert select_platform(install("nested"), None).platform.name == "nested"


def test_a_broken_plugin_leaves_no_hook_behind(install):
    plugins = install("another_cpu", "typo")
    offered = [platform for found in plugins.hook.engine_platforms() for platform in found]
    assert not any(type(platform).__module__.startswith("sample") for platform in offered)
