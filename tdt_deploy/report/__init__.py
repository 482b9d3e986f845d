"""Showing results: tables, summaries for CI, figures and the page."""
