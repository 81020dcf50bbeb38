"""A manifest is planned into jobs, workers judge and convert them, and a lock records the results."""
