"""Split a user's own PyMC model by subject, into a model that the engine can compile."""
