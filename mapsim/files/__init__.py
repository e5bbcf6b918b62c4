"""Readers that validate users' input files, and writers of CSV and JSON results."""
