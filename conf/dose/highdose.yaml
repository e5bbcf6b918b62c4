# Train for one epoch.
name: highdose
