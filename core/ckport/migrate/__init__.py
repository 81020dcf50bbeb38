"""`ckport migrate`: a manifest is planned into jobs, workers judge and convert them, and the lock records the results.

This package serves the command line, and has no public names.
"""
