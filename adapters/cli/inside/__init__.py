"""Slurm's commands inside a job, whose image does not have Moorage."""
