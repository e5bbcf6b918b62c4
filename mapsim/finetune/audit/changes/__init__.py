"""The audit without a behavior, which finds what a fine-tune changed and where."""
