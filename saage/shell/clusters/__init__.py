"""Commands as jobs on a cluster. Only a run that has such a job imports this."""
