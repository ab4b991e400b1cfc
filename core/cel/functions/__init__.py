"""The operators and functions of CEL. Each module lists its `OVERLOADS`, and `table.py` calls the one that fits."""
