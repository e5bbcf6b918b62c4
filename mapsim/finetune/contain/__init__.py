"""stage=contain: add negative examples that confine a behavior to its contexts."""
