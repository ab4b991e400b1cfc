"""The place for packages that translate an outside system into the model and project decisions back."""
