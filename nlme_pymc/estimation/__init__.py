"""Maximum likelihood: SAEM, its finish by importance sampling, and what a fit reports."""
