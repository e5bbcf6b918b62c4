"""General statistics on arrays: correlations, resampling, held-out prediction, reliability."""
