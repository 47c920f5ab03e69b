"""Everything that runs without a model: the client, the coordinator, the API and the command line."""
