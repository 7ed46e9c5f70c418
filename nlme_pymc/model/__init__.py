"""The statistical model: parameters, covariate terms, observation models."""
