from moorage.adapters.testing import NodeBuilder, PodBuilder, simulate

DEAR = NodeBuilder("dear").allocatable(cpu=4).label("example.com/cents-per-hour", "900")
THRIFTY = NodeBuilder("thrifty").allocatable(cpu=4).label("example.com/cents-per-hour", "100")


def test_the_cheap_node_fills_first():
    result = simulate(DEAR, THRIFTY, PodBuilder("job").requests(cpu=3).replicas(2))
    assert result.nodes == {"job-0": "thrifty", "job-1": "dear"}


def test_a_pod_waits_rather_than_pass_its_cap():
    result = simulate(DEAR, PodBuilder("job").label("example.com/max-cents-per-hour", "500"))
    assert "1 node(s) cost more than the pod's cap" in result["job"].message
