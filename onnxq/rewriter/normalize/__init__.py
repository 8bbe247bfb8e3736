"""Put a model in the forms that the planner reads."""
