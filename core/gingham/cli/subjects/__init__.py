"""What `check`, `explain`, `bench` and `tune` work on: models, files and networks."""
