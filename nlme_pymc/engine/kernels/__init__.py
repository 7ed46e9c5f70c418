"""Loops over subjects, compiled once for all models, which reach them as function addresses.

Each kernel takes ``first`` and ``stride`` and works on those subjects only. A subject's result
depends on nothing else, so it is the same on any number of threads.
"""
