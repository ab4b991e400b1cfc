"""What would happen, found by running the planner in forks: expected starts, suggestions and what-ifs."""
