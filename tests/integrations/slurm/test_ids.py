"""Which element of an array a plain id means."""

import pytest

from moorage.core.model.evictions import EVICTIONS
from moorage.integrations.slurm.columns import Row
from moorage.integrations.slurm.elements import JobId, elements_of
from tests.support.submitted import slurm_job


@pytest.mark.parametrize(("is_earlier", "ids"), [(False, ["101", "102", "100"]), (True, ["100", "101", "102"])])
def test_an_element_has_the_id_that_its_script_was_given_by_this_release_or_an_earlier_one(is_earlier, ids):
    job, _ = slurm_job(100, array="0-2", elements=3)
    if is_earlier:
        del job["metadata"]["annotations"][EVICTIONS]
    assert [Row(each, str(each.array_index), 0).field("A") for each in elements_of(job, [])] == ids
    assert JobId.parse("102").positions([job])[1] == {ids.index("102")}
