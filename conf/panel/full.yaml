# The published sizes: 16 sources and 26 targets.
bank: 400
probes: 50
training: 30
max_new_tokens: 1024
positives: 300
negatives: 300
dose_rows: 30
js_samples: 8
js_max_tokens: 256
