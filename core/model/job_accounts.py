"""The name of a ServiceAccount that is made for one Job, so that the Job can submit others."""

# The Job's name follows. The chart's admission policy moorage-job-accounts has this prefix too.
JOB_ACCOUNT_PREFIX = "moorage-job-"
