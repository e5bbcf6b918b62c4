"""The Deposon study: reasoning-path scoring with a verifiable ledger, and link prediction."""
