"""The commands that follow and manage submitted jobs. In them, `root` is a job's top object, such as its Job."""
