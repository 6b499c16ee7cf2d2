"""The workers: who they are, how they fare, and which one gets a request."""
