"""Link prediction on concept graphs by the paper's "field", a potential over edge weights."""
