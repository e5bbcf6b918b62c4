# The original analysis, flaws included. docs/battery.md says what each switch changes.
sort_contexts: false
exclude_self_values: false
count_observed: false
identified_heldout: false
confirm_needs_band: false
fair_trial: false
gcv_counts_intercept: false
