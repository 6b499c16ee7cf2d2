"""What the gateway tells its operator: metrics, logs and traces."""
