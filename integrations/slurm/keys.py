"""How a Job is known as a Slurm job."""

# A label. An array's elements have the following ids, in the order of their indexes, but the last has this one.
# It is so in Slurm, and Snakemake takes the end of the element with this id for the end of the array.
JOB_ID = "moorage.dev/slurm-job-id"
# A label with the highest of those.
LAST_ID = "moorage.dev/slurm-last-id"

# Annotations.
JOB_NAME = "moorage.dev/slurm-job-name"
USER = "moorage.dev/slurm-user"
NODES = "moorage.dev/slurm-nodes"
# The indexes, as in 0,6,16-32:4. Pod i is node i % nodes of the element at position i // nodes.
ARRAY = "moorage.dev/slurm-array"

# Keys of the job's ConfigMap: the script, and the array indexes that are not to run, one to a line.
SCRIPT_KEY = "slurm_script"
CANCELLED_KEY = "cancelled"


def job_name(job_id: int) -> str:
    """Name the Job and its children. The API server thus lets no two jobs of a namespace have one id."""
    return f"slurm-{job_id}"
