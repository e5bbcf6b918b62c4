"""The battery: a fixed set of statistical tests of one predictor against a leakage grid."""
