"""Jobs in the state: whose pods are whose, the pods that are still to come, and the edits that start and stop them.

The fold comes in by `following.py`. The nouns, in the order in which they are worked out:

- A `Claim` traces a pod to its job.
- A `ResolvedJob` is the job itself: its object, its roles, and the terms that plugins give it.
- A `JobPods` counts its real pods, with a `Hand` for each.
- A `AdmissionStatus` is its latest admission, and how that ended.
- A `PodOverrides` is what those make of its pods: their gangs, queue and priority.
- A `JobState` holds all of them, and the pods that are expected.

From a job state, `edits.py` tells what is due to the job's object, and `changes.py` does that to a manifest.
"""
