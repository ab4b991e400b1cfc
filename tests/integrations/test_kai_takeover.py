"""What KAI leaves behind when Moorage takes its place."""

from moorage.adapters.testing import simulate
from moorage.integrations.kai.takeover import TAKEOVER
from tests.support import dialects as d


def test_a_share_that_kais_webhook_prepared_is_not_bound():
    share = d.kai_pod("own", gpus=0).annotation("gpu-fraction", "0.5")
    prepared = d.kai_pod("kais", gpus=0).annotation("gpu-fraction", "0.5").annotation("runai/shared-gpu-configmap", "c")
    result = simulate(d.node(gpus=1), d.kai_queue("q", 1), share, prepared)
    assert (result["own"].node, result["kais"].reason) == ("n", "InvalidWorkload")


def test_the_schedulers_flags_become_settings():
    flags = {"max-consolidation-preemptees": ["3"], "default-staleness-grace-period": ["-1s"]}
    settings = TAKEOVER.settings(None, "home", "", lambda name: flags.get(name, []))
    assert settings == {"namespace": "home", "maxMoves": 3, "staleAfter": None}
