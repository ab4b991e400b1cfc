from moorage.adapters.testing import NodeBuilder, PodBuilder

DEAR = NodeBuilder("dear").allocatable(cpu=4).label("example.com/cents-per-hour", "900")
THRIFTY = NodeBuilder("thrifty").allocatable(cpu=4).label("example.com/cents-per-hour", "100")


def test_the_cheap_node_fills_first(moorage_simulate):
    result = moorage_simulate(DEAR, THRIFTY, PodBuilder("job").requests(cpu=3).replicas(2))
    assert result.nodes == {"job-0": "thrifty", "job-1": "dear"}


def test_a_pod_waits_rather_than_pass_its_cap(moorage_simulate):
    frugal = PodBuilder("frugal").label("example.com/max-cents-per-hour", "500")
    lavish = PodBuilder("lavish").label("example.com/max-cents-per-hour", "900")
    result = moorage_simulate(DEAR, frugal, lavish)
    assert result.nodes == {"frugal": None, "lavish": "dear"}
    assert "1 node(s) cost more than the pod's cap" in result["frugal"].message


def test_a_node_without_a_price_costs_the_default(moorage_simulate):
    cluster = [THRIFTY, NodeBuilder("unpriced"), PodBuilder("job")]
    config = {"plugins": {"cheapest-node": {"settings": {"defaultPrice": 500}}}}
    assert moorage_simulate(cluster)["job"].node == "unpriced"
    assert moorage_simulate(cluster, config=config)["job"].node == "thrifty"
