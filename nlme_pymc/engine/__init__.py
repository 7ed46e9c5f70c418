"""A model and a study as machine code: each subject's likelihood, and NUTS on it."""
