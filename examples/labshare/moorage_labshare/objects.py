"""Labshare's objects. Only the fields that are declared here are kept, so a change of status wakes nothing."""

from typing import Annotated

import msgspec

from moorage.core.api import Kind

# The pod label that names its Experiment.
MEMBER_OF = "labshare.example.com/experiment"

Gpus = Annotated[int, msgspec.Meta(ge=0)]


class LabSpec(msgspec.Struct, frozen=True, rename="camel"):
    # It lends those that it leaves idle, and takes them back.
    owned_gpus: Gpus = 0
    max_gpus: Gpus | None = None


class Lab(msgspec.Struct, frozen=True):
    spec: LabSpec


class ExperimentSpec(msgspec.Struct, frozen=True):
    lab: Annotated[str, msgspec.Meta(min_length=1)]
    # So many pods start together.
    size: Annotated[int, msgspec.Meta(ge=1)] = 1
    # It may evict the others of its lab.
    urgent: bool = False


class Experiment(msgspec.Struct, frozen=True):
    spec: ExperimentSpec


LAB = Kind("labshare.example.com/v1", "Lab", "labs", schema=Lab, namespaced=False)
EXPERIMENT = Kind("labshare.example.com/v1", "Experiment", "experiments", schema=Experiment)
