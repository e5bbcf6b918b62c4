"""The reports of predict, audit and contain. Each starts with its finding."""
