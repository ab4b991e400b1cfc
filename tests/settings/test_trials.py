"""Each setting changes what Moorage does, in the way that its trial says."""

from functools import cache

import pytest

from tests.settings import chart_trials, config_trials
from tests.settings.paths import with_setting
from tests.support.helm import rendered


@pytest.mark.parametrize("key", config_trials.TRIALS)
def test_a_key_of_the_config_file(key):
    outcome, expected, beside = config_trials.TRIALS[key]
    assert [outcome(with_setting(beside, key, value)) for value, _ in expected] == [each for _, each in expected]
    assert any(each != expected[0][1] for _, each in expected), "the values must make a difference"


@cache
def rendering(name):
    values = chart_trials.RENDERINGS.get(name, {})
    for path, trial in chart_trials.TRIALS.items():
        values = with_setting(values, path, trial.given) if trial.rendering == name else values
    return rendered(values)


@pytest.mark.parametrize("path", chart_trials.TRIALS)
def test_a_value_of_the_chart(path):
    given, outcome, expected, name = chart_trials.TRIALS[path]
    assert outcome(rendering(name)) == (given if expected is chart_trials.AS_GIVEN else expected)
    assert outcome(rendering(name)) != outcome(rendering("defaults"))
