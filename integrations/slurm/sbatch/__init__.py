"""sbatch's command line, variables and directives, read into a Request. The way in is `reading.py`."""
