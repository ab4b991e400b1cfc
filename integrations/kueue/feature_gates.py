"""Kueue's feature gates. Moorage has none, so it takes a Configuration only if that leaves them at their defaults."""

_ON = """
AdmissionFairSharing AdmissionGatedBy AssignQueueLabelsForPods CleanupProvisioningRequestsOnEviction
DeferRayServiceFinalizationForRedisCleanup ElasticJobsViaWorkloadSlices FairSharingPreemptWithinNominal
FairSharingPrioritizeNonBorrowing FinishOrphanedWorkloads FlavorFungibility FlavorFungibilityPreserveScanProgress
KueueDRAIntegration KueueDRAIntegrationExtendedResource KueueDRAIntegrationPartitionableDevices
KueueDRARejectWorkloadsWhenDRADisabled LWSImmutableGroupSize ManagedJobsNamespaceSelectorAlwaysRespected MultiKueue
PartialAdmission PodIntegrationValidateGroupOwner PrioritySortingWithinCohort QuotaCheckStrategy ReclaimablePods
RecomputeAssignmentUponPreemptionTargetsOverlap SchedulingEquivalenceHashing SkipAncestorCheckForDeletedWorkloads
SkipReassignmentForPodOwnedWorkloads TASAssignmentsEncodingByHostnamePrefix TASCacheNodeMatchResults
TASCacheTopologyTree TASCachingRemainingResources TASFailedNodeReplacement TASFailedNodeReplacementFailFast
TASHandleOverlappingFlavors TASMultiLayerTopology TASProfileMixed TASRecomputeAssignmentWithinSchedulingCycle
TASReplaceNodeOnNodeTaints TASReplaceNodeOnPodTermination TASValidateWorkloadSliceSize TopologyAwareScheduling
UnadmittedWorkloadsObservability ValidateRayAndSparkJobUpdates VectorizedResourceRequests
WorkloadIdentifierAnnotations WorkloadPriorityClassDefaulting WorkloadValidateResourcesAreNonNegative
RemoveFinalizersWithStrictPatch WorkloadValidationForPodSetMetadata
"""
_OFF = """
ConcurrentAdmission ElasticJobsViaWorkloadSlicesWithTAS FailureRecoveryPolicy FastQuotaReleaseInPodIntegration
PrioritizePreemptorWorkloads PriorityBoost
RejectUpdatesToCQWithInvalidOnFlavors SchedulerLibraryIntegration ShortWorkloadNames TASBalancedPlacement
TASReplaceNodeDueToNotReadyOverFixedTime UnadmittedWorkloadsExplicitStatus WorkloadRequestUseMergePatch
TASRespectNodeAffinityPreferred
"""
# Older files have these, which Kueue has since removed.
_ALWAYS_ON = """
ConfigurableResourceTransformations HierarchicalCohorts LendingLimit LocalQueueDefaulting ManagedJobsNamespaceSelector
MultiplePreemptions ObjectRetentionPolicies ProvisioningACC
"""
_DEFAULTS = dict.fromkeys((_ON + _ALWAYS_ON).split(), True) | dict.fromkeys(_OFF.split(), False)
# The first is honoured. The others only let Kueue do what another setting asks for, or concern its own servers.
_EITHER_WAY = (
    "DisableWaitForPodsReady",
    "SparkApplicationIntegration",
    "TLSOptions",
    "VisibilityOnDemand",
    "KueueDRAIntegrationConsumableCapacity",
)


def is_acceptable(gate: str, value: object) -> bool:
    """Say whether Moorage behaves as asked. What concerns only a MultiKueue manager, or metrics, decides nothing."""
    if gate in _EITHER_WAY or gate.startswith("MultiKueue") or "Metric" in gate:
        return isinstance(value, bool)
    return gate in _DEFAULTS and _DEFAULTS[gate] is value
