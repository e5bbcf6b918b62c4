"""The HTML reports and figures of the Deposon study."""
