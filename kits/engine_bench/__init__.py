"""`engine bench`: workloads, a light client, and each result as a share of the machine's limit."""
