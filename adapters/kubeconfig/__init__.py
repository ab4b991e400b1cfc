"""How the controller and the commands alike find a cluster, and prove who they are."""
