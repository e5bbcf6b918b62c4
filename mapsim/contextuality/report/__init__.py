"""The HTML reports and results.json values of the contextuality study."""
