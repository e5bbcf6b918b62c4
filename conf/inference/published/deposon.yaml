# The original analysis, flaws included. docs/deposon.md and docs/deposon-field.md say what each
# switch changes.
fair_ties: false
whole_words: false
normalize_length: false
expressions: false
add_strongest: false
exact_chance: false
skip_vacuous: false
squared_residual: true
