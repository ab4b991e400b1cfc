import pytest

from moorage.adapters.testing import MoorageError, PodBuilder


def declared(name, lab, arrives=0, **spec):
    metadata = {"name": name, "annotations": {"moorage.dev/simulate-arrival": str(arrives)}}
    spec = {"lab": lab, **spec}
    return {"apiVersion": "labshare.example.com/v1", "kind": "Experiment", "metadata": metadata, "spec": spec}


def member(name):
    return PodBuilder(name).scheduler("labshare").label("labshare.example.com/experiment", name).requests(gpus=1)


def experiment(name, lab, size, arrives=0, **spec):
    return [declared(name, lab, size=size, **spec), *member(name).arrives(arrives).replicas(size)]


def statuses(result, kind):
    return {patch.name: patch.body for patch in result.patches if patch.kind.name == kind}


def test_a_lab_borrows_idle_gpus_and_its_status_shows_it(moorage_simulate):
    result = moorage_simulate("cluster.yaml", experiment("lens", "optics", 6))
    assert statuses(result, "Experiment") == {"lens": {"phase": "Running", "nodes": ["gpu-1"]}}
    assert statuses(result, "Lab") == {
        "genomics": {"usedGpus": "0", "running": 0, "waiting": 0},
        "optics": {"usedGpus": "6", "running": 1, "waiting": 0},
    }


def test_an_experiment_waits_whole_at_its_labs_limit_and_says_why(moorage_simulate):
    result = moorage_simulate("cluster.yaml", experiment("align", "genomics", 3), experiment("fold", "genomics", 2))
    assert [result[pod].node for pod in ("fold-0", "fold-1")] == [None, None]
    assert result["fold-0"].reason == "OverLimit"
    assert statuses(result, "Experiment")["fold"] == {"phase": "Waiting", "message": result["fold-0"].message}
    assert statuses(result, "Lab")["genomics"] == {"usedGpus": "3", "running": 1, "waiting": 1}


def test_a_lab_takes_back_what_it_lent(moorage_simulate):
    borrowers = [experiment("lens", "optics", 4), experiment("prism", "optics", 4, arrives=1)]
    result = moorage_simulate("cluster.yaml", borrowers, experiment("fold", "genomics", 4, arrives=10))
    assert {(each.name, each.for_) for each in result.evictions} == {(f"prism-{n}", "default/fold") for n in range(4)}
    assert statuses(result, "Experiment")["fold"]["phase"] == "Running"


@pytest.mark.parametrize(("urgent", "evicted"), [(False, 0), (True, 4)])
def test_an_urgent_experiment_evicts_the_others_of_its_lab(moorage_simulate, urgent, evicted):
    late = experiment("fold", "genomics", 2, arrives=10, urgent=urgent)
    assert len(moorage_simulate("cluster.yaml", experiment("align", "genomics", 4), late).evictions) == evicted


def test_a_pod_waits_for_its_experiment_to_appear(moorage_simulate):
    pods = [member("fold").runs_for(5), member("stray")]
    result = moorage_simulate("cluster.yaml", pods, declared("fold", "genomics", arrives=30))
    assert (result["fold"].started, statuses(result, "Experiment")) == (30, {"fold": {"phase": "Succeeded"}})
    assert "there is no Experiment stray" in result["stray"].message


def test_an_experiment_of_an_unknown_lab_says_so(moorage_simulate):
    result = moorage_simulate("cluster.yaml", experiment("fold", "alchemy", 1))
    assert "labshare/alchemy" in statuses(result, "Experiment")["fold"]["message"]


def test_a_senseless_experiment_is_refused_by_its_field(moorage_simulate):
    with pytest.raises(MoorageError, match=r"spec\.size"):
        moorage_simulate("cluster.yaml", declared("fold", "genomics", size=0))
