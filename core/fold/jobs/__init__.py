"""Works out the `JobState` of each job, and the `Member` of each pod. `core/state/jobs.py` defines the data.

The planner knows only members. A job reaches it as the gang, queue and priority of its pods, and as expected pods:
members that stand for pods that do not exist yet.

The fold calls only `index.py`, whose `update_job` is the function to read first. The rest, in the order of their use:

- `ownership.py`: which job a pod belongs to, and what a pod keeps when its owner is gone.
- `building.py`: resolves a job's object and settings, counts its pods, and builds its `JobState`.
- `admission.py`: a job's phase, and how decisions and observations change its `AdmissionStatus`.
- `gang_timeout.py`: a dialect's job follows its oldest pod, and may have only so long to gather its gang.
- `members.py`: what a job imposes on its pods, and each real pod as the planner sees it.
- `expected_pods.py`: which pods a job will have, and each namespace's budget of them.

The job reconciler and the simulator write to the cluster with the other two:

- `desired.py`: which writes a job's object and pods need, as a function of its `JobState`.
- `mutations.py`: makes each of those on a manifest.
"""
