"""What can be done for a unit that does not fit. `cycle.py` lists the actions, and gives them their one signature."""
