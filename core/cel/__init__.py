"""An evaluator of CEL, the language in which a claim or a device class selects devices.

It is our own because no library for Python bounds the work of an evaluation, and tenants write the expressions.
It does not check types beforehand: the API server has done that.

- `selector.py`: the entry point, with the caches.
- `tokens.py` and `syntax.py`: from text to a tree.
- `device.py`: the part of a device that an expression reads, and its value in CEL.
- `evaluation.py`: from a tree to a value, with the macros.
- `values.py` and `budget.py`: the types of CEL, and the bound on work.
- `functions/`: the operators and functions, one module for each of Kubernetes' libraries.
"""
