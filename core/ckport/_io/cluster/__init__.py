"""One result, written by the workers of a Dask cluster.

The writer runs on the client, which records what it would put in each file. Each file is then one job. Workers read the
source and write the staging directory directly, and only checksums come back. The client publishes, as for any result.

    jobs       what a worker does
    recording  a writer's calls as jobs
    client     sending jobs to workers
    staging    the staging directory that uses them
"""
