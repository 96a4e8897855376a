"""Pure functions from records to findings, shared by live runs and saved ones."""
